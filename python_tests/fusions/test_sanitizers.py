"""Every kernel of `decode_prologue` under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from itertools import product

import pytest
import torch

from fusions.test_decode_prologue import BLOCK, PLAIN, TOKEN, inputs, run
from layers import DEEPSEEK, GLM_5, GLM_FLASH

# A cluster takes one head, with the weights fetched early or late, or three heads in turn.
MODELS = {
    "deepseek": (DEEPSEEK, (2, 16, 33)),
    "glm-5": (GLM_5, (4, 9, 31)),
    "glm-flash": (GLM_FLASH, (5, 10, 31)),
}


def launch_all(model, form):
    widths, heads = MODELS[model]
    for tokens, (i, count) in product((1, 7, 16), enumerate(heads)):
        entry = ("residual", "normed")[(i + (form == TOKEN)) % 2]
        print(form, tokens, count, entry, flush=True)
        run(inputs(torch.device("cuda", 0), widths, count, (form, form), tokens, entry))
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("form", [BLOCK, TOKEN, PLAIN])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing(tool, model, form):
    if not shutil.which("compute-sanitizer") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it takes compute-sanitizer and an sm90 GPU")
    # Without torch's pool, the tool knows where each tensor ends.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"from fusions.test_sanitizers import launch_all; launch_all({model!r}, {form!r})"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    subprocess.run([*command, sys.executable, "-c", script], env=os.environ | env, check=True)
