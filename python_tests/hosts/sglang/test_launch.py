"""The switch, the settings and the hooks, through SGLang's own ways to start."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from mlafuse import __version__
from moe_models import write_models
from posing import ISOLATION, run_in_subprocess

pytestmark = pytest.mark.sglang

SERVE = [str(Path(sys.executable).with_name("sglang")), "serve"]
MODULE = [sys.executable, "-m", "sglang.launch_server"]
ENGINE = [sys.executable, "-c", "import sglang; sglang.Engine(model_path='dummy')"]
ADAPTER = "mlafuse.hosts.sglang.switch"
ARGUMENTS = "sglang.srt.server_args.ServerArgs"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_models(tmp_path_factory.mktemp("launch"))
    # Without a GPU, SGLang imports its RoPE kernel from vLLM. No test here gets to call it.
    (root / "vllm").mkdir()
    (root / "vllm" / "_custom_ops.py").write_text("rotary_embedding = None\n")
    return root


def server_arguments(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return (
        f"--model-path {model} --enable-mlafuse --host 127.0.0.1 --port {port} --device cpu "
        "--load-format dummy --skip-tokenizer-init --skip-server-warmup --max-total-tokens 256 "
        "--attention-backend torch_native --disable-overlap-schedule"
    ).split()


def launch(command, root, until="The server is fired up", **env):
    """The exit status and output of `command`. Once it prints `until` it is ended, with None."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MLAFUSE_")}
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    env = inherited | ISOLATION | {"PYTHONPATH": path, "TRITON_INTERPRET": "1"} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            for line in process.stdout:
                output += line
                if until in line:
                    return None, output
            return process.wait(), output
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_the_flag_reaches_the_scheduler_which_reports_once(root):
    status, output = launch([*MODULE, *server_arguments(root / "block")], root)
    assert status is None, output
    assert output.count(f"mlafuse {__version__} in sglang {version('sglang')} on cpu") == 1, output
    assert "on cpu, no kernels. Not supported: nothing is fused" in output
    assert "FP8 MoE back end: triton" in output


def test_a_refused_back_end_stops_the_server(root):
    arguments = [*server_arguments(root / "block"), "--moe-runner-backend", "triton"]
    status, output = launch([*SERVE, *arguments], root, MLAFUSE_DENY_MOE="triton")
    assert status, output
    assert "triton cannot run these FP8 experts: it is denied by MLAFUSE_DENY_MOE" in output


def test_a_bad_setting_stops_the_server(root):
    command = [*SERVE, *server_arguments(root / "block")]
    status, output = launch(command, root, MLAFUSE_DENY_MOE="cutless")
    assert status == 1, output
    assert "mlafuse: MLAFUSE_DENY_MOE: unknown value 'cutless'; valid values are aiter" in output


def test_a_bad_setting_stops_the_python_api(root):
    status, output = launch(ENGINE, root, MLAFUSE_ENABLE="1", MLAFUSE_BACKEND="fast")
    assert status == 1, output
    assert "mlafuse: MLAFUSE_BACKEND: unknown value 'fast'" in output


def switch_on_in_steps():
    """Load the plugin switched off; enable it against a changed host, then against the real one."""
    from unittest.mock import patch

    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry
    from sglang.srt.server_args import prepare_server_args

    # Another plugin's faulty hook, for which the registry drops ours of the same target too.
    HookRegistry._hooks[f"{ARGUMENTS}.from_cli_args"].append((None, print, None))
    load_plugins()
    with patch.dict(os.environ, MLAFUSE_BACKEND="ignored while off"):
        prepare_server_args(["--model-path", "dummy"])
    seen = {"off": [ADAPTER in sys.modules, os.environ.get("MLAFUSE_ENABLE")]}
    seen["registry"] = sorted(HookRegistry._patched)

    from sglang.srt.model_executor.model_runner import ModelRunner

    from mlafuse.hosts.patching import installed
    from mlafuse.hosts.sglang import switch
    from mlafuse.hosts.sglang.blocks import moe
    from mlafuse.settings import Settings

    def enable(**env):
        switch.enable.cache_clear()
        stopped = None
        with patch.dict(os.environ, env), patch.object(switch.logger, "warning") as warning:
            try:
                prepare_server_args(["--model-path", "dummy", "--enable-mlafuse"])
            except SystemExit as error:
                stopped = str(error)
        hooks = sorted({installed(hook) for hook in moe.patches(Settings())})
        return {"stopped": stopped, "warnings": warning.call_count, "hooks": hooks}

    with patch.object(ModelRunner, "init_attention_backends", None):
        seen["changed"] = enable()
        seen["changed, strict"] = enable(MLAFUSE_STRICT="1")
    seen["real"] = enable()
    return seen


@pytest.fixture(scope="module")
def seen():
    return run_in_subprocess(switch_on_in_steps)


def test_switched_off_the_adapter_is_not_imported(seen):
    assert seen["off"] == [False, None]


def test_a_hook_that_the_registry_drops_goes_in_directly(seen):
    assert seen["registry"] == [f"{ARGUMENTS}.add_cli_args"]
    assert seen["real"]["hooks"] == [True]  # so the flag was read


def test_every_hook_fits_the_real_host(seen):
    assert seen["real"] == {"stopped": None, "warnings": 0, "hooks": [True]}


def test_a_failed_hook_leaves_the_host_stock_with_a_warning(seen):
    assert seen["changed"] == {"stopped": None, "warnings": 1, "hooks": [False]}


def test_strict_refuses_to_start_after_a_failed_hook(seen):
    assert "no function ModelRunner.init_attention_backends" in seen["changed, strict"]["stopped"]


def test_strict_refuses_to_start_with_nothing_fused(root):
    status, output = launch([*SERVE, *server_arguments(root / "block")], root, MLAFUSE_STRICT="1")
    assert status, output
    assert "MLAFUSE_STRICT=1, and nothing is fused" in output
