"""A vLLM worker extension, which only the worker imports."""

import load

load.watch_memory()


class Extension:
    pass
