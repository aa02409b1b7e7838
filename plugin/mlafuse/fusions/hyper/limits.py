"""Where `hyper_connection` has kernels, and which batches the hooks give it."""

ARCHITECTURE = "sm90"
STREAMS = 4  # This is also in csrc/hyper/arguments.cuh.
HIDDEN_SIZES = (512, 4096, 7168)  # of a model for tests, V4-Flash and V4-Pro
# The largest batch that a hook gives the op, which itself takes any. No larger one has been timed.
HOOK_TOKENS = 64
# Up to this many tokens vLLM projects the streams in float32, before they are rounded. So do we.
FLOAT_TOKENS = 32


def refusal(*, architecture: str, dtype: str, streams: int, hidden: int) -> str | None:
    """Why there is no kernel for a residual of `streams` rows of `hidden` values."""
    if architecture != ARCHITECTURE:
        return f"the fused hyper-connection exists for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused hyper-connection needs bfloat16, got {dtype}"
    if streams != STREAMS:
        return f"the fused hyper-connection needs {STREAMS} streams, got {streams}"
    if hidden not in HIDDEN_SIZES:
        sizes = ", ".join(map(str, HIDDEN_SIZES))
        return f"the fused hyper-connection needs a hidden size of {sizes}, got {hidden}"
    return None
