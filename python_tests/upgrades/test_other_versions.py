"""On a version of a host that we do not support, start-up goes on and says what became of us.
scripts/test-older-hosts runs these; beside the supported versions they are skipped."""

import io
import logging
import re
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch

import posing
from models import write_config
from moe_models import write_models

SUPPORTED = {"vllm": "0.35.0", "sglang": "1.0.1"}
VERDICT = r"mlafuse \S+ (in \w+ on cpu|fuses nothing: \S|is off.*: \S)"


def needs_another(host):
    if version(host) == SUPPORTED[host]:
        pytest.skip(f"this is the supported {host}")


def load_in_vllm(folder):
    """The log of a worker that poses as an H100. Older releases have no MLA engine for the CPU."""
    posing.pose_as_cuda(90)
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.gpu_worker import Worker

    log = io.StringIO()
    logging.getLogger("vllm.mlafuse").addHandler(logging.StreamHandler(log))
    folder = write_config(Path(folder), "deepseek", "block", 2)
    config = posing.engine_config(folder, additional_config={"mlafuse": True})
    with posing.building(config):
        worker, model = Worker(config, 0, 0, "", is_driver_worker=True), initialize_model(config)
        worker.device = torch.device("cpu")
        worker.model_runner = MagicMock(intermediate_tensors=None, get_model=lambda: model)
        with patch.object(worker, "_scoped_allocator_max_split", create=True):
            worker.load_model()
    return log.getvalue()


@pytest.mark.vllm
def test_a_vllm_worker_loads_its_model(tmp_path):
    needs_another("vllm")
    log = posing.run_in_subprocess(load_in_vllm, tmp_path, env={"MLAFUSE_BACKEND": "reference"})
    print(log)
    assert re.search(VERDICT, log)


@pytest.mark.sglang
def test_sglang_starts_with_the_flag(tmp_path):
    from hosts.sglang.test_launch import MODULE, launch, server_arguments

    needs_another("sglang")
    (write_models(tmp_path) / "vllm").mkdir()  # Without a GPU, SGLang imports a kernel from there.
    (tmp_path / "vllm" / "_custom_ops.py").write_text("rotary_embedding = None\n")
    status, log = launch([*MODULE, *server_arguments(tmp_path / "bf16")], tmp_path)
    print(*re.findall(r"mlafuse \d.*", log), sep="\n")
    assert status is None, log
    assert re.search(VERDICT, log)
