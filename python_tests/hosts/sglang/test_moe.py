"""The prediction and the guard against SGLang's own argument resolution and MoE layers."""

import itertools
import tempfile

import pytest

from mlafuse.errors import InputError
from mlafuse.hardware import GPUS
from mlafuse.hosts.sglang.rules.moe import MOE
from mlafuse.settings import Settings
from moe_models import FORMATS, write_models
from posing import run_in_subprocess

pytestmark = pytest.mark.sglang

CUDA = [gpu for gpu in GPUS.values() if gpu.capability]
FP8 = [gpu for gpu in CUDA if gpu.fp8_gemm]
UNKNOWN = 107
REQUESTS = ["auto", "cutlass", "triton", "flashinfer_trtllm"]
DENIED = {
    "guarded": frozenset(),
    "no-trtllm": frozenset({"flashinfer_trtllm", "cutlass"}),
    "no-triton": frozenset({"triton"}),
}


def over(gpus):
    return pytest.mark.parametrize("gpu", gpus, ids=lambda gpu: gpu.architecture)


def launch_everything(root):
    """The runner of a layer for every GPU, format and request: stock, and under each deny list."""
    from unittest.mock import patch

    import torch
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.utils import MoeRunnerBackend, RoutingMethodType
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.runtime_context import SpawnRanks, get_flags, override_platform, publish
    from sglang.srt.server_args import ServerArgs

    from mlafuse.hosts.patching import install
    from mlafuse.hosts.sglang.blocks import moe

    publish(ServerArgs(model_path="dummy", device="cpu"), role="scheduler", ranks=SpawnRanks(0))
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel("gloo")

    def launch(name, request):
        args = ServerArgs(
            model_path=f"{root}/{name}",
            device="cpu",
            skip_tokenizer_init=True,
            moe_runner_backend=request,
        )
        args.resolve_once()
        get_flags().moe.runner_backend = MoeRunnerBackend(resolved_view(args).moe_runner_backend)
        model = model_config_of(args)
        quant_config = model.quantization and get_quant_config(model, LoadConfig(), {})
        with torch.device("meta"):
            layer = FusedMoE(
                num_experts=16,
                hidden_size=256,
                intermediate_size=128,
                layer_id=0,
                top_k=2,
                quant_config=quant_config,
                prefix="model.layers.0.mlp.experts",
                routing_method_type=RoutingMethodType.DeepSeekV3,
            )
        return {"runner": layer.runner_backend.value, "chosen": moe.chosen(layer)}

    outcomes = {}
    for mode in ["stock", *DENIED]:
        patches = moe.patches(Settings(deny_moe=DENIED[mode])) if mode in DENIED else []
        install(patches)
        for capability in [*(gpu.capability for gpu in CUDA), UNKNOWN]:
            major, minor = divmod(capability, 10)
            families = {f"is_sm{family}0": major == family for family in (9, 10, 11, 12)}
            with (
                override_platform(
                    is_cuda=True, device_sm=capability, device_capability=(major, minor), **families
                ),
                # It asks the driver, and is true wherever the assertion after it is.
                patch("sglang.srt.layers.quantization.fp8.cutlass_fp8_supported", lambda: True),
            ):
                for name, request in itertools.product([*FORMATS, "bf16"], REQUESTS):
                    try:
                        outcome = launch(name, request)
                    except (ValueError, AssertionError) as error:
                        outcome = {"error": str(error)}
                    outcomes[f"{mode} {capability} {name} {request}"] = outcome
        for hook in patches:
            setattr(hook.owner, hook.name, getattr(hook.owner, hook.name).__wrapped__)
    return outcomes


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    outcomes = run_in_subprocess(launch_everything, write_models(tmp_path_factory.mktemp("moe")))
    return lambda *key: outcomes[" ".join(map(str, key))]


def predicted(gpu, name, request, denied=frozenset()):
    try:
        return MOE.choose(gpu, FORMATS[name][1], request, denied).selected
    except InputError:
        return None


@over(CUDA)
@pytest.mark.parametrize("mode", DENIED)
def test_automatic_prediction_equals_the_guarded_host(outcome, gpu, mode):
    actual = {name: outcome(mode, gpu.capability, name, "auto").get("chosen") for name in FORMATS}
    assert actual == {name: predicted(gpu, name, "auto", DENIED[mode]) for name in FORMATS}


@over(FP8)
def test_automatic_prediction_equals_the_stock_host(outcome, gpu):
    names = FORMATS.keys() - {"dynamic"}
    actual = {name: outcome("stock", gpu.capability, name, "auto").get("runner") for name in names}
    assert actual == {name: predicted(gpu, name, "auto") for name in names}


@over(CUDA)
@pytest.mark.parametrize("mode", ["stock", "guarded"])
def test_cutlass_runs_where_predicted(outcome, gpu, mode):
    for name in FORMATS:
        runs = outcome(mode, gpu.capability, name, "cutlass").get("runner") == "cutlass"
        assert runs == bool(predicted(gpu, name, "cutlass")), name


@over(CUDA)
def test_every_predicted_request_builds(outcome, gpu):
    for name, request in itertools.product(FORMATS, REQUESTS):
        if expected := predicted(gpu, name, request):
            assert outcome("guarded", gpu.capability, name, request).get("runner") == expected


@pytest.mark.parametrize("capability", [90, 100, 103, 120, 121])
def test_cutlass_covers_sm120_too(outcome, capability):
    assert outcome("guarded", capability, "block", "cutlass")["runner"] == "cutlass"


@pytest.mark.parametrize(
    ("key", "reason", "advice"),
    [
        (("guarded", 89, "block", "cutlass"), "not sm89", "backend triton."),
        (("guarded", 110, "block", "cutlass"), "not sm110", "backend triton or deep_gemm."),
        (("guarded", 90, "static", "cutlass"), "does not take per-tensor", "triton"),
        (("guarded", 120, "block", "flashinfer_trtllm"), "not sm120", "or cutlass."),
        (("guarded", 100, "dynamic", "flashinfer_trtllm"), "does not take", "triton"),
        (("guarded", 80, "block", "auto"), "not sm80", "No back end of sglang"),
        (("no-trtllm", 100, "block", "flashinfer_trtllm"), "MLAFUSE_DENY_MOE", "triton"),
        (("no-trtllm", 90, "block", "cutlass"), "MLAFUSE_DENY_MOE", "triton"),
        (("no-triton", 90, "block", "auto"), "MLAFUSE_DENY_MOE", "deep_gemm or cutlass"),
        (("no-triton", UNKNOWN, "block", "triton"), "MLAFUSE_DENY_MOE", "Name another"),
    ],
)
def test_a_refusal_gives_the_reason_and_what_would_work(outcome, key, reason, advice):
    error = outcome(*key)["error"]
    assert reason in error
    assert advice in error


def test_dynamic_per_tensor_experts_leave_trtllm_which_needs_input_scales(outcome):
    assert outcome("stock", 100, "dynamic", "auto")["runner"] == "flashinfer_trtllm"
    assert outcome("guarded", 100, "dynamic", "auto")["runner"] == "triton"


def test_an_unknown_gpu_is_left_to_the_host_but_for_the_deny_list(outcome):
    for case in itertools.product(FORMATS, REQUESTS):
        assert outcome("guarded", UNKNOWN, *case) == outcome("stock", UNKNOWN, *case)
    assert outcome("no-trtllm", UNKNOWN, "block", "auto")["runner"] == "triton"


@over(CUDA)
def test_unquantised_experts_are_left_alone(outcome, gpu):
    assert outcome("stock", gpu.capability, "bf16", "auto")["chosen"] is None
    for mode, request in itertools.product(DENIED, REQUESTS):
        case = (gpu.capability, "bf16", request)
        assert outcome(mode, *case) == outcome("stock", *case)
