"""Every kernel that is Hopper's alone, under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from itertools import product

import pytest
import torch

import v4_prologues
from fusions import (
    test_attention,
    test_grouped_output,
    test_hyper,
    test_index_projections,
    test_linear,
    test_moe,
    test_moe_int4,
    test_moe_mxfp4,
    test_sparse_attention,
    test_window_attention,
)
from fusions.test_decode_prologue import BLOCK, PLAIN, TOKEN, inputs, run
from layers import DEEPSEEK, GLM_5, GLM_FLASH
from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.formats.projections import QUANTS

# A cluster takes one head, with the weights fetched early or late, or three heads in turn.
MODELS = {
    "deepseek": (DEEPSEEK, (2, 16, 33)),
    "glm-5": (GLM_5, (4, 9, 31)),
    "glm-flash": (GLM_FLASH, (5, 10, 31)),
}


def launch_all(model, form):
    widths, heads = MODELS[model]
    for tokens, (i, count) in product((1, 7, 16, 27), enumerate(heads)):
        entry = ("residual", "normed")[(i + (form == TOKEN)) % 2]
        print(form, tokens, count, entry, flush=True)
        run(inputs(torch.device("cuda", 0), widths, count, (form, form), tokens, entry))
    torch.cuda.synchronize()


def launch_indexer():
    device = torch.device("cuda", 0)
    for widths, form, tokens, entry in (
        (GLM_5, BLOCK, 1, "normed"),
        (GLM_5, PLAIN, 11, "residual"),
        (DEEPSEEK, BLOCK, 27, "residual"),
    ):
        given = inputs(device, widths, 2, (form, form), tokens, entry)
        run(test_index_projections.with_index(given, form=form, hadamard=True))
    torch.cuda.synchronize()


def launch_experts():
    """A ring that is filled once or several times; experts with one visit and with two."""
    device = torch.device("cuda", 0)
    for tokens, hidden, width, experts in (
        (1, 7168, 256, 256),
        (27, 2048, 128, 384),
        (9, 6144, 512, 8),
    ):
        shape = {"hidden": hidden, "width": width, "experts": experts}
        given = test_moe.inputs(device, tokens, routing=ops.Routing(top_k=8), **shape)
        ops.moe_block(**given, is_padding=torch.arange(tokens, device=device) == 2)
    given = test_moe.inputs(device, 11, width=1152)
    ops.mlp(given["x"], given["shared"])
    torch.cuda.synchronize()


def launch_4bit_experts():
    """Rings of either depth that go round, and a down projection that ends in half a stage."""
    device = torch.device("cuda", 0)
    for tokens, hidden in product((1, 27), (4096, 7168)):
        shape = {"hidden": hidden, "width": 640}
        ops.int4_moe_block(**test_moe_int4.inputs(device, tokens, **shape))
        shape |= {"top_k": 6, "by_id": hidden == 4096}
        for layout in {"by_output": tokens == 1}, {"layout": "marlin"}, {"layout": "flashinfer"}:
            ops.mxfp4_moe_block(**test_moe_mxfp4.inputs(device, tokens, **shape, **layout))
    torch.cuda.synchronize()


def launch_attention():
    """Blocks with several units, and with a ring that goes round; then o_proj."""
    device = torch.device("cuda", 0)
    for layout, tokens in product(CacheLayout, (1, 2, 4)):
        lengths = [30000, *range(4, 90, 5)]
        shape = {"layout": layout, "heads": 8, "value": 256}
        test_attention.run(test_attention.inputs(device, lengths, [tokens] * len(lengths), **shape))
    for quant, tokens in product(QUANTS, (1, 9, 31)):
        ops.linear(*test_linear.inputs(device, quant, tokens, columns=2432))
    torch.cuda.synchronize()


def launch_sparse_attention():
    """Whole bands and short ones, whose steps go round the stages."""
    device, tests = torch.device("cuda", 0), test_sparse_attention
    for layout, heads in product(tests.limits.LAYOUTS, (8, 20)):
        with tests.sms(1):
            tests.run(tests.inputs(device, [190, 3], [9, 1], layout=layout, heads=heads, width=150))
    torch.cuda.synchronize()


def launch_hyper_connection():
    """Both projections; whole tiles and short ones; clusters that take several rounds."""
    for hidden, tokens in product((4096, 7168), (1, 27, 261)):
        given = test_hyper.inputs(torch.device("cuda", 0), tokens, hidden)
        form = "fp8-group128:packed:ue8m0"
        ops.hyper_connection(**given, format=form, out=given["residual"], settled=tokens > 1)
    torch.cuda.synchronize()


def launch_window_attention():
    """Clusters of each size, with and without rows in their inboxes; then wo_a."""
    device, tests = torch.device("cuda", 0), test_window_attention
    for tokens, selected in product((1, 9, 20, 33), (0, 512)):
        pooled = [3000] + [7] * (tokens - 1)
        given = tests.inputs(device, [128] * tokens, pooled, heads=16, selected=selected)
        tests.run(given, settled=True)
    for tokens in 1, 9, 31:
        ops.grouped_output(**test_grouped_output.inputs(device, tokens, groups=2, group_heads=8))
    torch.cuda.synchronize()


def launch_window_projections():
    """Rings that are filled once and that go round, then each kernel of the query."""
    device = torch.device("cuda", 0)
    for tokens, (hidden, q_latent) in product((1, 13, 27), ((1024, 1024), (7168, 1536))):
        first = v4_prologues.input_arguments(device, tokens, hidden, rows=q_latent + 512)
        latents = ops.input_projections(**first, overlap_next=True)[0]
        second = v4_prologues.query_arguments(device, tokens, q_latent, heads=2, ue8m0=True)
        ops.window_query(**second | {"latents": latents}, padded_heads=5, settled=True)
    torch.cuda.synchronize()


def sanitise(tool, call):
    if not shutil.which("compute-sanitizer") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it takes compute-sanitizer and an sm90 GPU")
    # Without torch's pool, the tool knows where each tensor ends.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"from fusions import test_sanitizers; test_sanitizers.{call}"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    command += ["--kernel-name=kns=mlafuse", sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | env, check=False).returncode


@pytest.mark.gpu
@pytest.mark.parametrize("form", [BLOCK, TOKEN, PLAIN])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_the_prologue(tool, model, form):
    assert sanitise(tool, f"launch_all({model!r}, {form!r})") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_the_indexer(tool):
    assert sanitise(tool, "launch_indexer()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_the_experts(tool):
    assert sanitise(tool, "launch_experts()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_the_4bit_experts(tool):
    assert sanitise(tool, "launch_4bit_experts()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_attention_and_o_proj(tool):
    assert sanitise(tool, "launch_attention()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_sparse_attention(tool):
    assert sanitise(tool, "launch_sparse_attention()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_the_hyper_connection(tool):
    assert sanitise(tool, "launch_hyper_connection()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_window_attention_and_wo_a(tool):
    assert sanitise(tool, "launch_window_attention()") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_tool_finds_nothing_in_the_window_projections(tool):
    assert sanitise(tool, "launch_window_projections()") == 0
