"""Explain a launch as it is written: variables, a host's program, and its arguments."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlafuse.errors import InputError
from mlafuse.explain.prediction import HOSTS, command_line, explain, variables
from mlafuse.fusions import Fusion
from mlafuse.hardware import Gpu
from mlafuse.plan.report import Explanation
from mlafuse.settings import Settings

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# What a shell would have acted on. Quoted as a word, it would mean something else.
_SHELL_SYNTAX = re.compile(r"^(\d?[<>]|[&|#~])|[$`]|[;&]$")


def words_of(arguments: Sequence[str]) -> list[str] | None:
    """The launch, which may also come in quotes as one argument, or None for a lone MODEL."""
    if len(arguments) > 1:
        return list(arguments)
    if os.path.lexists(arguments[0]) or not re.search(r"\s", arguments[0]):
        return None
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", arguments[0]))
    except ValueError as error:
        raise InputError(
            f"{arguments[0]}: no such file or folder, and no launch: {error}"
        ) from None
    return words if _program(words) else None


def explain_launch(
    words: Sequence[str], gpu: Gpu, environ: Mapping[str, str], *, quoted: bool
) -> Explanation:
    """The plan for `words`, if they were run in `environ`. If `quoted`, no shell has read them."""
    if not (found := _program(words)):
        raise InputError(
            "expected one MODEL, or after -- a launch with `vllm serve`, `sglang serve` or "
            "`python -m sglang.launch_server`"
        )
    name, end = found
    host, before = HOSTS[name], words[:end]
    assigned = {match[1]: match[2] for word in before if (match := _ASSIGNMENT.fullmatch(word))}
    environ = {**environ, **assigned}
    line = host.read_line(words[end:], environ)
    options = replace(line.options, aiter=line.options.aiter and gpu.is_rocm)
    settings = Settings.from_environment(Fusion, environ)
    explanation = explain(line.source, gpu, options, settings)
    notes = [*line.notes, *explanation.notes]
    if line.unfollowed:
        names = ", ".join(dict.fromkeys(line.unfollowed))
        notes.append(f"this plan leaves out {names}, which can change it; the host's log will tell")
    command = ""
    literal = not (quoted and any(map(_SHELL_SYNTAX.search, words)))
    if explanation.switch and line.switched_on and literal:
        needed = variables(settings) | host.variables(options)
        inherited = {key: value for key, value in needed.items() if key not in assigned}
        command = command_line(inherited, [*before, *line.switched_on])
    return replace(explanation, command=command, notes=tuple(notes), ignored_flags=(*line.ignored,))


def _program(words: Sequence[str]) -> tuple[str, int] | None:
    """The host, and where its arguments start. Anything may come first, as `env` or `uv run`."""
    names = [os.path.basename(word) for word in words]
    for start in range(len(words)):
        for name, host in HOSTS.items():
            for program in host.PROGRAMS:
                if tuple(names[start : start + len(program)]) == program:
                    return name, start + len(program)
    return None
