"""What no host can show without its GPU, ROCm above all. The tests of each host cover CUDA."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlafuse.errors import InputError
from mlafuse.explain.prediction import HOSTS
from mlafuse.formats import Quant
from mlafuse.fusions import Fusion
from mlafuse.hardware import GPUS, by_architecture
from mlafuse.plan.moe import Experts
from mlafuse.settings import MOE_BACKENDS, Settings

BLOCK = Experts("block", Quant.FP8_GROUP128)
CHANNEL = Experts("channel", Quant.FP8_TOKEN)
STATIC = Experts("tensor", Quant.FP8_STATIC)
WEIGHT_ONLY = Experts("channel", Quant.NONE)


@pytest.mark.parametrize(
    ("host", "architecture", "experts", "options", "expected"),
    [
        ("vllm", "sm90", CHANNEL, {}, "cutlass"),
        ("vllm", "sm100", CHANNEL, {}, "cutlass"),
        ("vllm", "sm120", CHANNEL, {}, "triton"),
        ("vllm", "sm121", CHANNEL, {}, "triton"),
        ("vllm", "sm80", BLOCK, {}, "marlin"),
        ("vllm", "sm89", BLOCK, {}, "triton"),
        ("vllm", "sm90", BLOCK, {"expert_parallel": True}, "flashinfer_cutlass"),
        ("vllm", "sm100", WEIGHT_ONLY, {}, "marlin"),
        ("vllm", "sm90", BLOCK, {"aiter": True}, "triton"),
        ("vllm", "gfx942", BLOCK, {}, "triton"),
        ("vllm", "gfx942", BLOCK, {"aiter": True}, "aiter"),
        ("vllm", "gfx950", CHANNEL, {"aiter": True}, "aiter"),
        ("vllm", "gfx1201", BLOCK, {"aiter": True}, "triton"),
        ("vllm", "gfx942", BLOCK, {"aiter": True, "denied": {"aiter"}}, "triton"),
        ("sglang", "gfx942", BLOCK, {}, "triton"),
        ("sglang", "gfx942", BLOCK, {"aiter": True}, "aiter"),
        ("sglang", "gfx90a", BLOCK, {"aiter": True}, "triton"),
        ("sglang", "gfx942", BLOCK, {"aiter": True, "denied": {"aiter"}}, "triton"),
        ("sglang", "gfx942", STATIC, {"aiter": True, "denied": {"aiter"}}, None),
        ("sglang", "sm120", BLOCK, {"requested": "cutlass"}, "cutlass"),
    ],
)
def test_choice(host, architecture, experts, options, expected):
    assert HOSTS[host].MOE.choose(GPUS[architecture], experts, **options).selected == expected


@pytest.mark.parametrize(
    ("host", "architecture", "experts", "options", "message"),
    [
        ("vllm", "sm120", CHANNEL, {"requested": "cutlass"}, "not sm120. Use --moe-backend triton"),
        ("vllm", "sm90", STATIC, {"requested": "cutlass"}, "in the fp8 format"),
        ("vllm", "sm100", BLOCK, {"requested": "flashinfer_cutlass"}, "only on sm90"),
        ("vllm", "gfx942", BLOCK, {"requested": "aiter"}, "VLLM_ROCM_USE_AITER=1"),
        ("vllm", "sm90", BLOCK, {"requested": "cutless"}, "valid values are auto, aiter, cutlass"),
        ("sglang", "gfx942", STATIC, {"requested": "triton", "aiter": True}, "only AITER reads"),
    ],
)
def test_refusal(host, architecture, experts, options, message):
    with pytest.raises(InputError, match=message):
        HOSTS[host].MOE.choose(GPUS[architecture], experts, **options)


def test_an_unknown_gpu_gets_no_prediction_and_no_veto():
    gpu = by_architecture("sm130")
    choice = HOSTS["vllm"].MOE.choose(gpu, CHANNEL)
    assert choice.selected is None
    assert "sm130" in choice.rejected["cutlass"]
    assert HOSTS["vllm"].MOE.veto("cutlass", gpu, set()) is None
    assert "MLAFUSE_DENY_MOE" in HOSTS["vllm"].MOE.veto("cutlass", gpu, {"cutlass"})


def test_every_back_end_can_be_denied_and_nothing_else():
    assert set(MOE_BACKENDS) == {
        name for table in (host.MOE.backends for host in HOSTS.values()) for name in table
    }
    denied = Settings.from_environment(Fusion, {"MLAFUSE_DENY_MOE": "Cutlass, triton"}).deny_moe
    assert denied == {"cutlass", "triton"}
    with pytest.raises(InputError, match=r"MLAFUSE_DENY_MOE: .*'cutless'.* aiter, cutlass"):
        Settings.from_environment(Fusion, {"MLAFUSE_DENY_MOE": "cutless"})


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    host=st.sampled_from(list(HOSTS)),
    gpu=st.sampled_from(list(GPUS.values())),
    experts=st.builds(
        Experts,
        st.sampled_from(["tensor", "channel", "block"]),
        st.sampled_from(Quant),
        st.sampled_from(["fp8", "compressed-tensors", "quark", "modelopt", "online"]),
    ),
    denied=st.frozensets(st.sampled_from(MOE_BACKENDS), max_size=4),
    aiter=st.booleans(),
)
def test_a_choice_exists_for_the_gpu_and_has_reasons(host, gpu, experts, denied, aiter):
    choice = HOSTS[host].MOE.choose(gpu, experts, None, denied, aiter)
    assert all(choice.rejected.values())
    if choice.selected is None:
        assert choice.rejected.keys() == HOSTS[host].MOE.backends.keys()
    else:
        assert choice.selected not in denied | choice.rejected.keys()
        assert gpu.architecture in HOSTS[host].MOE.backends[choice.selected].architectures
        requested = HOSTS[host].MOE.choose(gpu, experts, choice.selected, denied, aiter)
        assert requested.selected == choice.selected
