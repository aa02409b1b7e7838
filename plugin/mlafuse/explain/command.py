"""`mlafuse explain`: its flags, and its output."""

import argparse
import json
import os
import subprocess

from mlafuse.errors import InputError
from mlafuse.explain.launch import explain_launch, words_of
from mlafuse.explain.prediction import HOSTS, explain
from mlafuse.explain.table import render
from mlafuse.fusions import Fusion
from mlafuse.hardware import Gpu, by_architecture, by_name
from mlafuse.hosts.line import is_on
from mlafuse.hosts.options import FLAGS, Options, flag_of
from mlafuse.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    parser.usage = (
        "%(prog)s [--gpu GPU] [--json] -- vllm serve MODEL ...\n"
        "       %(prog)s [--gpu GPU] [--json] -- sglang serve MODEL ...\n"
        "       %(prog)s [--gpu GPU] [--json] MODEL [host settings]"
    )
    what = "a folder, a config.json or a hub id; or after --, a whole launch"
    parser.add_argument("model", metavar="MODEL", nargs="+", help=what)
    parser.add_argument("--gpu", help="a product or an architecture, such as H100 or gfx942")
    parser.add_argument("--json", action="store_true", help="print JSON")
    group = parser.add_argument_group("host settings")
    for option in FLAGS:
        flag, default, help = flag_of(option.name), option.default, option.metadata["help"]
        if default is False:
            group.add_argument(flag, action="store_true", help=help)
        elif isinstance(default, int | float):
            group.add_argument(flag, type=type(default), default=default, metavar="N", help=help)
        elif option.name.endswith("_config"):
            group.add_argument(flag, default=default, metavar="JSON", help=help)
        else:
            group.add_argument(flag, type=str.lower, default=default, metavar="NAME", help=help)


def run(arguments: argparse.Namespace) -> int:
    """Print the plan and return the exit status."""
    gpu = _local_gpu() if arguments.gpu is None else by_name(arguments.gpu)
    values = {option.name: getattr(arguments, option.name) for option in FLAGS}
    if words := words_of(arguments.model):
        # The launch names its host, so --host is no mistake.
        if given := [
            option.name
            for option in FLAGS
            if values[option.name] != option.default and option.name != "host"
        ]:
            raise InputError(f"{flag_of(given[0])}: with a launch, the host's flags go inside it")
        explanation = explain_launch(words, gpu, os.environ, quoted=len(arguments.model) == 1)
    else:
        host = HOSTS.get(arguments.host)
        values["aiter"] |= bool(gpu.is_rocm and host and is_on(os.environ, host.MOE.aiter_switch))
        settings = Settings.from_environment(Fusion)
        explanation = explain(arguments.model[0], gpu, Options(**values), settings)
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
