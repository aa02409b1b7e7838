"""SGLang's plugin entry point: adds --enable-mlafuse, and loads the adapter when switched on."""

import argparse
import logging
import os
from typing import Any

from mlafuse.errors import InputError, StartupError
from mlafuse.hosts.patching import Function, Patch
from mlafuse.settings import Settings, enabled_by_environment

_SWITCH = "MLAFUSE_ENABLE"


def register() -> None:
    """SGLang calls this in the launcher, before it parses arguments, and in each child."""
    from sglang.srt.server_args import ServerArgs

    from mlafuse.hosts.sglang.registry import hook

    try:
        hook(
            [
                Patch(ServerArgs, "add_cli_args", ("parser",), _adding_flag),
                Patch(ServerArgs, "from_cli_args", ("cls", "args"), _reading_flag),
            ]
        )
    except StartupError as error:
        # The parser will refuse the flag, so nobody runs without us unawares.
        logging.getLogger("mlafuse").warning("mlafuse: only %s=1 enables it: %s", _SWITCH, error)
    _start()


def _adding_flag(original: Function) -> Function:
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        original(parser)
        parser.add_argument("--enable-mlafuse", action="store_true", help="Enable mlafuse.")

    return add_cli_args


def _reading_flag(original: Function) -> Function:
    def from_cli_args(cls: type, args: argparse.Namespace) -> Any:
        if getattr(args, "enable_mlafuse", False):
            # ServerArgs drops fields that it does not know; spawned processes inherit this.
            os.environ[_SWITCH] = "1"
            _start()
        return original(cls, args)

    return from_cli_args


def _start() -> None:
    try:
        if enabled_by_environment():
            from mlafuse.fusions import Fusion
            from mlafuse.hosts.sglang.switch import enable

            enable(Settings.from_environment(Fusion))
    except (InputError, StartupError) as error:
        # SGLang logs any Exception from a plugin and serves on.
        raise SystemExit(f"mlafuse: {error}") from error
