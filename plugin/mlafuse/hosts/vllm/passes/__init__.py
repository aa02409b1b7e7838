"""FX rewrites, one fusion a file. An adapter tells them which nodes are which."""
