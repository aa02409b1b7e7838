"""What holds for every fusion, and for one that no host's rules have heard of."""

import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest

import mlafuse.plan
from mlafuse import ops
from mlafuse.formats import (
    Activation,
    CacheLayout,
    MlaShape,
    PageLayout,
    Quant,
    WindowedShape,
    int4,
    mxfp4,
)
from mlafuse.fusions import WINDOWED, Fusion, specs
from mlafuse.fusions.steps import Ours, Steps
from mlafuse.hardware import CPU, GPUS
from mlafuse.hosts.sglang.rules import launch as sglang
from mlafuse.hosts.vllm.rules import launch as vllm
from mlafuse.model.layer import (
    Cache,
    HyperConnections,
    Indexer,
    Layer,
    Mla,
    Mlp,
    Projection,
    Windowed,
)
from mlafuse.model.obstacles import Obstacle, Trait, by_trait, only
from mlafuse.plan import Decision, Kernels, Launch, decide
from mlafuse.plan.report import summary
from mlafuse.plan.spec import Spec, nothing
from mlafuse.prove import trials
from mlafuse.runtime.op import Op
from mlafuse.settings import Backend, Settings

GEMM, HOPPER = "a GEMM", GPUS["sm90"]
LAUNCH = Launch("a host", specs(*Fusion), compiled=True, readable_gemms=(GEMM,))
EVERYTHING = Settings(preview=frozenset(Fusion))
each_fusion = pytest.mark.parametrize("fusion", list(Fusion))


def layer_for(fusion):
    """A layer of DeepSeek-V3.2, or of V4, in which this fusion is on."""
    fp8 = Projection("a_proj", Quant.FP8_GROUP128, GEMM, Activation(Quant.FP8_GROUP128))
    if fusion in WINDOWED:
        widths = WindowedShape(16, 1024, 512, 64, 128, 1, 2, 1024)
        windowed = Windowed(widths, Cache(PageLayout("fp8_ds_v4"), "the model's"), fp8, fp8, fp8)
        experts = Projection("experts", gemm=mxfp4.PACKED_EXPERTS)
        mlp = Mlp(512, (experts, fp8, fp8), 256, ops.Routing(6, scoring=ops.Scoring.SQRT_SOFTPLUS))
        blocks = {"mlp": mlp, "windowed": windowed, "hyper": HyperConnections(4, 20)}
        return Layer(0, 4096, "bfloat16", (fp8,), **blocks)
    reader = Projection("a_proj") if fusion == Fusion.INPUT_NORM else fp8
    shape, cache = MlaShape(16, 1536, 512, 128, 64, 128), Cache(CacheLayout.FP8, "asked for")
    if fusion == Fusion.SPARSE_ATTENTION:
        cache = Cache(CacheLayout.DS_MLA, "asked for")
    mla = Mla(shape, cache, fp8, Indexer(64, 128, fp8), o_proj=fp8, sparse=True)
    mlp = Mlp(2304, (fp8,)) if fusion == Fusion.DENSE_MLP else Mlp(256, (fp8,), 256, ops.Routing(8))
    if fusion == Fusion.INT4_MOE_BLOCK:
        mlp = replace(mlp, projections=(Projection("experts", gemm=int4.TILED_EXPERTS),))
    return Layer(0, 7168, "bfloat16", (reader,), mla, mlp=mlp)


def op_of(fusion):
    """The op of its folder, or among several the one of its name."""
    module = importlib.import_module(f"mlafuse.fusions.{fusion.spec.folder}.op")
    named = {op.name: op for op in vars(module).values() if isinstance(op, Op)}
    return named.get(fusion) or module.OP


def plan_for(fusion, layer=None, gpu=HOPPER, launch=LAUNCH, **settings):
    return decide(
        [layer or layer_for(fusion)], gpu, launch, replace(EVERYTHING, **settings), Kernels()
    )


def verdict(fusion, **changes):
    return plan_for(fusion, **changes).layers[0].fusions[fusion]


@each_fusion
def test_it_is_on_with_a_reason_that_the_log_gives(fusion):
    line = f"  {fusion}: fused in 1 of 1 layers: {verdict(fusion).reason}"
    assert verdict(fusion).reason and line in summary(plan_for(fusion)).splitlines()


@each_fusion
def test_whatever_is_unknown_or_in_the_way_turns_it_off(fusion):
    layer = layer_for(fusion)
    assert not verdict(fusion, gpu=CPU).enabled
    assert not verdict(fusion, layer=replace(layer, dtype="float32")).enabled
    assert verdict(fusion, disable={fusion}) == Decision(False, "turned off by MLAFUSE_DISABLE")
    assert not any(verdict(fusion, disable={base}).enabled for base in fusion.spec.needs(layer))
    obstacles = [Obstacle("no"), only(fusion, "no")]
    for obstacle in obstacles + [by_trait("no", trait) for trait in fusion.spec.traits]:
        assert verdict(fusion, layer=replace(layer, obstacles=(obstacle,))).reason == "no"
        assert verdict(fusion, launch=replace(LAUNCH, obstacles=(obstacle,))).reason == "no"


@each_fusion
def test_its_op_is_public_and_is_tried_at_start_up_and_by_check(fusion):
    op = op_of(fusion)
    assert op.name in ops.__all__
    assert op in {trial.op for trial in trials.of_plan(plan_for(fusion))}
    assert op in {trial.op for trial in trials.every_kernel(HOPPER, Backend.NATIVE, EVERYTHING)}


@each_fusion
def test_kernels_that_have_never_run_are_launched_only_on_request(fusion):
    op = op_of(fusion)
    checked = {trial.op for trial in trials.every_kernel(HOPPER, Backend.NATIVE, Settings())}
    by_default = verdict(fusion, preview=frozenset())
    siblings = [other.spec for other in Fusion if other.spec.folder == fusion.spec.folder]
    assert by_default.enabled == fusion.spec.has_run
    assert (op in checked) == any(spec.has_run for spec in siblings)
    assert by_default.enabled or "MLAFUSE_PREVIEW" in by_default.reason
    asked = Settings.from_environment(Fusion, {"MLAFUSE_PREVIEW": fusion})
    assert verdict(fusion, preview=asked.preview).enabled


def test_a_fusion_for_all_layers_or_none_follows_the_one_that_cannot_have_it():
    fusion, launch = Fusion.DECODE_ATTENTION, replace(LAUNCH, all_or_none=("decode_attention",))
    layer = layer_for(fusion)
    plain = replace(layer, index=1, mla=None)
    odd = replace(layer, index=2, obstacles=(Obstacle("no"),))
    assert decide([layer, plain], HOPPER, launch, EVERYTHING, Kernels()).layers[0].has(fusion)
    plan = decide([layer, plain, odd], HOPPER, launch, EVERYTHING, Kernels())
    assert plan.layers[0].fusions[fusion].reason.endswith("is off in 2")
    assert fusion not in plan.enabled and plan.layers[0].has(Fusion.O_PROJ)


@each_fusion
def test_it_has_a_benchmark_and_a_host(fusion):
    bench = importlib.import_module(f"mlafuse.fusions.{fusion.spec.folder}.bench")
    assert issubclass(Steps, bench.Steps) and issubclass(Ours, bench.Ours)
    assert fusion.spec in vllm.FUSIONS + sglang.FUSIONS


def test_the_plan_names_no_fusion_and_no_host():
    names = re.compile("|".join([*Fusion, "vllm", "sglang"]), re.IGNORECASE)
    for file in Path(mlafuse.plan.__file__).parent.glob("*.py"):
        assert not names.findall(file.read_text()), file.name


NEWCOMER = Spec(
    name="newcomer",
    folder="newcomer",
    traits=frozenset({Trait.READS_WEIGHTS, Trait.REORDERS_SUMS}),
    only_in=None,
    by_pattern=False,
    has_run=True,
    guard=lambda layer, context: Decision(True, "it fits"),
    needs=nothing,
)


def in_vllm(feature):
    return vllm.feature_obstacles([feature])


def in_sglang(feature):
    return sglang.launch([feature], aiter=False, aiter_input_norm=False).obstacles


@pytest.mark.parametrize(
    ("obstacles_of", "feature", "enabled"),
    [
        (in_vllm, vllm.Feature.LORA, False),
        (in_vllm, vllm.Feature.BATCH_INVARIANT, False),
        (in_vllm, vllm.Feature.HISPARSE, True),
        (in_sglang, sglang.Feature.LORA, False),
        (in_sglang, sglang.Feature.DETERMINISTIC, False),
        (in_sglang, sglang.Feature.COMPILE, False),
        (in_sglang, sglang.Feature.TREE_DRAFTS, True),
    ],
)
def test_a_new_fusion_is_off_where_its_traits_are_not_allowed(obstacles_of, feature, enabled):
    launch = Launch("a host", (NEWCOMER,), obstacles=obstacles_of(feature))
    expected = Decision(enabled, "it fits" if enabled else feature.value)
    assert verdict(NEWCOMER.name, launch=launch) == expected
