"""A host's command line, as far as it changes a plan. Each host's rules list its own flags."""

import argparse
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from mlafuse.errors import InputError
from mlafuse.hosts.options import Options
from mlafuse.model.checkpoint import Source

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)([.=].*)?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Line:
    """What a host makes of the arguments that follow its program."""

    source: Source
    options: Options
    switched_on: Sequence[str] | None  # those arguments with our switch, unless it refuses them
    ignored: Sequence[str]  # flags that change no plan
    unfollowed: Sequence[str]  # flags and variables that may, in ways that are not predicted
    notes: Sequence[str] = ()


class Parser(argparse.ArgumentParser):
    """Takes abbreviations and `--flag=value` as the hosts' parsers do, which are also argparse."""

    def __init__(self, unfollowed: Collection[str]) -> None:
        super().__init__(add_help=False, argument_default=argparse.SUPPRESS)
        # `with_config_file` has taken the one spelling of --config that the hosts read.
        self.add_argument(
            "--config", *unfollowed, dest="unfollowed", action=_Naming, nargs="*", default=()
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"in the launch, {message}")

    def read(self, words: Sequence[str], model_flag: str) -> tuple[dict[str, Any], list[str]]:
        """The values that were given, the model among them, and the flags that are not ours."""
        parsed, rest = self.parse_known_args(words)
        given = vars(parsed)
        if rest and not flag_in(rest[0]) and (rest[0] == words[0] or "model" not in given):
            given["model"] = rest[0]
        if "model" not in given:
            self.error(f"no model was found; put it before the flags, or after {model_flag}")
        return given, list(dict.fromkeys(filter(None, map(flag_in, rest))))


class _Naming(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        namespace.unfollowed = (*namespace.unfollowed, flag)


def flag_in(word: str) -> str | None:
    """The flag's name, without a key or a value, which may be a secret."""
    return found[1] if (found := _FLAG.fullmatch(word)) else None


def dashed(word: str) -> str:
    """`word`, with dashes for the underscores in a flag's name."""
    name = flag_in(word) or ""
    return name.replace("_", "-") + word[len(name) :]


def json_object(text: str) -> dict[str, Any]:
    """The type of a flag that takes JSON."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON; is it quoted? {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    """Whether a host's switch in the environment is on."""
    return environ.get(variable, "").strip().lower() in ("1", "true")


def with_config_file(words: Sequence[str]) -> list[str]:
    """`words`, with the flags of a --config file ahead of the others, which therefore win."""
    if "--config" not in words[:-1]:
        return list(words)
    import yaml

    place = words.index("--config")
    file, own = Path(words[place + 1]).expanduser(), [*words[:place], *words[place + 2 :]]
    try:
        settings = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--config {file}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise InputError(f"--config {file}: expected flags' names with their values")
    flags = [word for key, value in settings.items() for word in _flag(dashed(f"--{key}"), value)]
    model = own[:1] if own and not flag_in(own[0]) else []
    return [*model, *flags, *own[len(model) :]]


def _flag(name: str, value: object) -> list[str]:
    if value is None or isinstance(value, bool):
        return [name] if value else []
    if isinstance(value, list):
        return [name, *map(str, value)]
    return [name, json.dumps(value, default=str) if isinstance(value, dict) else str(value)]
