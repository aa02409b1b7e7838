"""The prediction and the guard against vLLM's own choice, as its real MoE layers make it."""

import itertools
import re
from dataclasses import asdict

import pytest

from mlafuse.errors import InputError
from mlafuse.hardware import GPUS
from mlafuse.hosts.vllm.rules.moe import MOE
from mlafuse.settings import Settings
from moe_models import FORMATS, write_models
from posing import building, engine_config, pose_as_cuda, run_in_subprocess

pytestmark = pytest.mark.vllm

CUDA = [gpu for gpu in GPUS.values() if gpu.capability]
UNKNOWN = 107
# hpc is left out: its kernels are a package that vLLM does not install.
MEMBERS = {
    "aiter": "AITER",
    "flashinfer_trtllm": "FLASHINFER_TRTLLM",
    "flashinfer_cutlass": "FLASHINFER_CUTLASS",
    "deep_gemm": "DEEPGEMM",
    "cutlass": "VLLM_CUTLASS",
    "triton": "TRITON",
    "marlin": "MARLIN",
    "humming": "HUMMING",
}
REQUESTS = ["auto", *MEMBERS]
DENIED = {
    "guarded": frozenset(),
    "some": frozenset({"cutlass", "triton", "flashinfer_trtllm"}),
    "all": frozenset(MEMBERS),
}
each_gpu = pytest.mark.parametrize("gpu", CUDA, ids=lambda gpu: gpu.architecture)


def build_everything(root):
    """What vLLM does for every GPU, format and request: stock, and under each deny list."""
    pose_as_cuda(90)
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

    from mlafuse.hosts.patching import install
    from mlafuse.hosts.vllm.blocks import moe

    prefixes = (f"model.layers.{index}.mlp" for index in itertools.count())

    def build(config, request):
        config.kernel_config.moe_backend = request
        hf_config = config.model_config.hf_config
        # Shared experts are linear layers, which have guards of their own.
        vars(hf_config)["n_shared_experts"] = None
        try:
            with building(config):
                layer = DeepseekV2MoE(
                    hf_config, config.parallel_config, config.quant_config, prefix=next(prefixes)
                )
        except (ValueError, NotImplementedError) as error:
            return {"error": str(error)}
        methods = (getattr(module, "quant_method", None) for module in layer.modules())
        members = {method.fp8_backend.name for method in methods if hasattr(method, "fp8_backend")}
        choice = moe.chosen(layer)
        return {"member": members.pop() if members else None, "chosen": choice and asdict(choice)}

    outcomes = {}
    for capability in [*(gpu.capability for gpu in CUDA), UNKNOWN]:
        pose_as_cuda(capability)
        configs = {name: engine_config(f"{root}/{name}") for name in [*FORMATS, "bf16"]}
        for mode in ["stock", *DENIED]:
            patches = moe.patches(Settings(deny_moe=DENIED[mode])) if mode in DENIED else []
            install(patches)
            for (name, config), request in itertools.product(configs.items(), REQUESTS):
                if name != "bf16" or request == "auto":
                    outcomes[f"{mode} {capability} {name} {request}"] = build(config, request)
            for hook in patches:
                setattr(hook.owner, hook.name, getattr(hook.owner, hook.name).__wrapped__)
    return outcomes


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    outcomes = run_in_subprocess(build_everything, write_models(tmp_path_factory.mktemp("moe")))
    return lambda *key: outcomes[" ".join(map(str, key))]


def predicted(gpu, name, request, denied=frozenset()):
    try:
        selected = MOE.choose(gpu, FORMATS[name][1], request, denied).selected
    except InputError:
        return None
    return MEMBERS.get(selected)


@each_gpu
@pytest.mark.parametrize("mode", ["stock", *DENIED])
def test_prediction_equals_the_host(outcome, gpu, mode):
    cases = list(itertools.product(FORMATS, REQUESTS))
    actual = {case: outcome(mode, gpu.capability, *case).get("member") for case in cases}
    assert actual == {case: predicted(gpu, *case, DENIED.get(mode, set())) for case in cases}


@pytest.mark.parametrize("capability", [*(gpu.capability for gpu in CUDA), UNKNOWN])
def test_the_guard_removes_nothing_that_works(outcome, capability):
    for case in itertools.product(FORMATS, REQUESTS):
        stock, guarded = (outcome(mode, capability, *case) for mode in ("stock", "guarded"))
        assert guarded.get("member") == stock.get("member"), case


@each_gpu
@pytest.mark.parametrize("mode", ["guarded", "some"])
def test_a_refusal_names_exactly_what_works(outcome, gpu, mode):
    for name in FORMATS:
        built = {request: outcome(mode, gpu.capability, name, request) for request in MEMBERS}
        working = {request for request, result in built.items() if "member" in result}
        for request in built.keys() - working:
            advice = re.search(r"Use --moe-backend (.*)\.$", built[request]["error"])
            assert set(advice[1].split(" or ")) == working, built[request]


@pytest.mark.parametrize("capability", [110, 120, 121])
def test_per_channel_experts_move_on_to_triton(outcome, capability):
    chosen = outcome("guarded", capability, "compressed-channel", "auto")["chosen"]
    assert chosen["selected"] == "triton"
    assert chosen["rejected"]["cutlass"] == f"it exists for sm90, sm100, sm103, not sm{capability}"


@pytest.mark.parametrize("capability", [90, 100, 103])
def test_per_channel_experts_keep_cutlass(outcome, capability):
    chosen = outcome("guarded", capability, "compressed-channel", "auto")["chosen"]
    assert chosen["selected"] == "cutlass"


@pytest.mark.parametrize("name", FORMATS)
def test_cutlass_on_sm120_is_refused_for_the_gpu(outcome, name):
    assert "not sm120" in outcome("guarded", 120, name, "cutlass")["error"]


def test_denying_everything_stops_with_the_cause(outcome):
    error = outcome("all", 90, "block", "auto")["error"]
    assert "triton: it is denied by MLAFUSE_DENY_MOE" in error
    assert "Use --moe-backend" not in error


def test_the_deny_list_holds_on_an_unknown_gpu(outcome):
    assert outcome("guarded", UNKNOWN, "compressed-channel", "auto")["member"] == "VLLM_CUTLASS"
    assert outcome("some", UNKNOWN, "compressed-channel", "auto")["member"] == "MARLIN"


def test_unquantised_experts_are_left_alone(outcome):
    assert outcome("all", 90, "bf16", "auto") == {"member": None, "chosen": None}
