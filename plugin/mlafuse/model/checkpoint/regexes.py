"""Regular expressions from a config, compiled only if that is sure to be quick."""

import math
import re

import regex  # type: ignore[import-untyped]

MAX_LENGTH = 8192
# The compiler writes a repeat out once for each required round, and cannot be interrupted.
_MAX_UNROLLED = 200_000
_REPEAT = re.compile(r"(\)?)(?:\+|\{(\d+))")
# In verbose mode, spaces and comments could hide a repeat from the count.
_VERBOSE = re.compile(r"\(\?[\w-]*x")
_PLAIN_START = re.compile(r"(?:\w|\\\.|\.[*+]?|\^)*+")


def compile_bounded(source: str) -> regex.Pattern[str]:
    """Compile with the engine that vLLM uses. Raises ValueError with the cause."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"longer than {MAX_LENGTH} characters")
    if _VERBOSE.search(source):
        raise ValueError("verbose mode is not supported")
    repeats = [(group, int(rounds or 1) + 1) for group, rounds in _REPEAT.findall(source)]
    copies = math.prod(rounds for group, rounds in repeats if group)
    size = len(source) + sum(rounds for group, rounds in repeats if not group)
    if copies * size > _MAX_UNROLLED:
        raise ValueError("its repeats are too large")
    try:
        return regex.compile(source)
    except Exception as error:  # Odd input also raises RecursionError, KeyError and others.
        raise ValueError(str(error)) from error


def plain_start(source: str) -> str:
    """The start of `source` in which every word must appear in whatever it matches."""
    if "(?" in source.replace("(?:", "") or _may_branch(source):
        return ""
    end = _PLAIN_START.match(source).end()  # type: ignore[union-attr]
    # A quantifier makes the character before it optional.
    return source[:end] if source[end : end + 1] in "$([\\" else source[: max(end - 1, 0)]


def _may_branch(source: str) -> bool:
    """Whether there may be a `|` outside every group."""
    if "|" not in source:
        return False
    depth = 0
    for token in re.findall(r"\\.|\[[\w-]+\]|[\[()|]", source, re.DOTALL):
        if token == "[" or (token == "|" and depth <= 0):
            return True
        depth += (token == "(") - (token == ")")
    return False
