"""What the proof against the host runs in vLLM."""
