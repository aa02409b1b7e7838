"""`moe_norm_quant` before SGLang's real MoE block, on the CPU posing as a Hopper GPU."""

from pathlib import Path

import pytest
import torch

import moe_blocks
import sglang_posing
from hosts.sglang.test_mlp import HIDDEN, MODELS, QUANTISED_BY_THE_HOST, Blocks
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

NORM = Fusion.MOE_NORM_QUANT
ONLY_OURS = Settings(backend=Backend.REFERENCE, disable=frozenset(Fusion) - {NORM})
# Name: what the norm emits, and how often stock quantises its output.
LAUNCHES = {
    "one more expert": ("fp8-group128:fast_group", 1),
    "separate": ("fp8-group128:tma:fast_group", 2),
}


def served(folder, changes, arguments):
    rig = Blocks(folder, changes, **arguments)
    decision = rig.fuse(ONLY_OURS).layers[1].fusions[NORM]
    x, residual = torch.randn(2, 70, HIDDEN).bfloat16()
    with rig._kernels():
        normed, _ = rig.norm(x, residual)
    outputs, passes = [], []
    # A copy has no pair, as after a fused all-reduce, and so takes stock's path.
    for given in normed.clone(), normed:
        QUANTISED_BY_THE_HOST.clear()
        outputs.append(rig.run(given)[0])
        passes.append(QUANTISED_BY_THE_HOST.count(HIDDEN))
    return {
        "emits": str(decision.emits or decision.reason),
        "passes": passes,
        "error": float(relative_error(*outputs)),
        "stale pair": hasattr(outputs[1], "mlafuse_pair"),
    }


def proved(rig):
    from mlafuse.hosts.sglang.cases import mlp

    decoder = rig.runner.model.model.layers[1]
    with rig._kernels():
        return moe_blocks.around_and_its_faults(
            mlp.Blocks(rig.runner), decoder, lambda: rig.fuse(ONLY_OURS), {NORM}
        )


def everything(folder):
    sglang_posing.pose_as("sm90")
    folders = (Path(folder, str(index)) for index in range(100))
    found = {name: served(next(folders), *MODELS[name][:2]) for name in LAUNCHES}
    rig = Blocks(next(folders), {}, enforce_shared_experts_fusion=True)
    found["proved"] = proved(rig)
    rig.norm.register_forward_hook(lambda *_: None)
    return found | {"hooked": rig.fuse(ONLY_OURS).layers[1].fusions[NORM].reason}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_subprocess(everything, tmp_path_factory.mktemp("blocks"))


@pytest.mark.parametrize("name", LAUNCHES)
def test_no_expert_quantises_the_norms_output_again(found, name):
    form, stock_passes = LAUNCHES[name]
    assert (found[name]["emits"], found[name]["passes"]) == (form, [stock_passes, 0])
    assert found[name]["error"] == 0
    assert not found[name]["stale pair"]  # The experts write their sum over the norm's output.


def test_misplaced_scales_are_caught(found):
    moe_blocks.assert_around_is_right(found["proved"])


def test_a_norm_that_another_plugin_watches_is_left_alone(found):
    assert found["hooked"] == "another plugin has hooked RMSNorm"
