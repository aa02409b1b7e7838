"""What an engine's plan and log say about the plugin, without the paths of the machine."""

import json
import re
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w.)\]])/(?:[\w.+@-]+/)+")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# vLLM starts every line of a message with a level, a time and a place. SGLang gives only the
# first line a time.
_PREFIX = re.compile(r"^(?:\(.*?\) )?(?:[A-Z]+ [\d:. -]+)?\[[^\]]*\] ")
# The word alone: not the key in a printed config, a module's name or a part of a path.
_PLUGIN = re.compile(r"(?:^|\s)mlafuse(?:[\s:,]|'s|$)")
_CHECKS = re.compile(r"mlafuse: the start-up checks took ([\d.]+) s")
_LINE_LENGTH = 400


def without_paths(text: str) -> str:
    """One short line in which only the file's name is left of each absolute path."""
    return _FOLDERS.sub("", text.replace("\n", " "))[:_LINE_LENGTH]


def plugin_lines(log: str) -> list[str]:
    """The plugin's messages, with the indented lines that continue them."""
    lines, continues = [], False
    for line in _COLOURS.sub("", log).splitlines():
        message = _PREFIX.sub("", line)
        if message.startswith(" "):
            wanted = continues
        else:
            wanted = continues = bool(_PLUGIN.search(message))
        if wanted:
            lines.append(without_paths(message))
    return lines


def checks_s(log: str) -> float | None:
    """The seconds that the plugin says its start-up checks took, for all the engine's models."""
    return sum(map(float, found)) if (found := _CHECKS.findall(log)) else None


def fused_layers(plan_file: Path) -> dict[str, int]:
    """For each fusion of a saved plan, the number of layers in which it is on."""
    counts: dict[str, int] = {}
    for layer in json.loads(plan_file.read_text())["layers"]:
        for fusion, decision in layer["fusions"].items():
            counts[fusion] = counts.get(fusion, 0) + decision["enabled"]
    return counts
