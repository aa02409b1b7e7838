"""`mlafuse bench`: the ops beside their peers, on this machine's GPU."""
