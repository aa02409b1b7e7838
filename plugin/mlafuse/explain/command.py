"""`mlafuse explain`: its flags, and its output."""

import argparse
import json
import os
import subprocess
from dataclasses import fields

from mlafuse.errors import InputError
from mlafuse.explain.prediction import HOSTS, explain
from mlafuse.explain.table import render
from mlafuse.fusions import Fusion
from mlafuse.hardware import Gpu, by_architecture, by_name
from mlafuse.hosts.options import Options, flag_of
from mlafuse.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    parser.add_argument("model", metavar="MODEL", help="a folder, a config.json or a hub id")
    parser.add_argument("--gpu", help="a product or an architecture, such as H100 or gfx942")
    parser.add_argument("--json", action="store_true", help="print JSON")
    group = parser.add_argument_group("host settings")
    for each in fields(Options):
        flag, default, help = flag_of(each.name), each.default, each.metadata["help"]
        if default is False:
            group.add_argument(flag, action="store_true", help=help)
        elif isinstance(default, int | float):
            group.add_argument(flag, type=type(default), default=default, metavar="N", help=help)
        elif each.name.endswith("_config"):
            group.add_argument(flag, default=default, metavar="JSON", help=help)
        else:
            group.add_argument(flag, type=str.lower, default=default, metavar="NAME", help=help)


def run(arguments: argparse.Namespace) -> int:
    """Print the plan and return the exit status."""
    gpu = _local_gpu() if arguments.gpu is None else by_name(arguments.gpu)
    values = {each.name: getattr(arguments, each.name) for each in fields(Options)}
    host = HOSTS.get(arguments.host)
    switch = os.environ.get(host.MOE.aiter_switch, "") if host else ""
    values["aiter"] |= gpu.is_rocm and switch.lower() in ("1", "true")
    explanation = explain(
        arguments.model, gpu, Options(**values), Settings.from_environment(Fusion)
    )
    print(json.dumps(explanation.as_json(), indent=2) if arguments.json else render(explanation))
    return 0


def _local_gpu() -> Gpu:
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10)
        major, minor = map(int, answer.stdout.split("."))
    except (OSError, subprocess.SubprocessError, ValueError):
        raise InputError("--gpu is needed, such as --gpu H100: nvidia-smi reports no GPU") from None
    return by_architecture(f"sm{major}{minor}")
