"""What holds for every config, GPU and launch."""

from hypothesis import given, settings
from hypothesis import strategies as st

import configs
from mlafuse.errors import InputError
from mlafuse.formats import Activation, MlaShape, Quant
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant.spec import shares_input
from mlafuse.hardware import GPUS, by_architecture
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from mlafuse.model.layer import Cache, Layer, Mla, Projection
from mlafuse.plan import Kernels, Launch, decide
from mlafuse.settings import Settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
pick = st.sampled_from
ignores = st.lists(pick(["re:.*1.self_attn", "*.2.*", *configs.names(0, "q_proj", "q_b_proj")]))
quantizations = st.one_of(
    st.none(),
    st.builds(configs.fp8, block=pick([None, 32, 64, 128]), ignored_layers=ignores),
    st.just(configs.fp8("static", None)),
    st.builds(configs.compressed, pick(list(configs.GROUPS)), ignore=ignores),
    st.builds(configs.quark, pick(list(configs.QUARK)), ignores),
    st.builds(configs.modelopt, pick(["FP8", "FP8_PB_WO", "NVFP4", "MXFP8", "NEW"]), ignores),
)
models = st.builds(
    configs.model,
    quantizations,
    num_hidden_layers=st.just(3),
    num_nextn_predict_layers=pick([0, 1]),
    hidden_size=pick([1024, 1088, 1001]),
    q_lora_rank=pick([None, 384, 200]),
    kv_lora_rank=pick([512, 256]),
    index_topk=pick([None, None, None, 2048]),
)
launches = st.fixed_dictionaries(
    {},
    optional={
        "host": pick(["vllm", "vllm", "sglang"]),
        "enforce_eager": st.booleans(),
        "dtype": pick(["bfloat16", "float16", "float32"]),
        "kv_cache_dtype": pick(["auto", "fp8", "fp8_e5m2"]),
        "quantization": pick(["", "fp8_per_block", "fp8_per_channel"]),
        "linear_backend": pick(["auto", "cutlass", "triton", "marlin"]),
        "tensor_parallel_size": pick([1, 8]),
    },
)


def check(plan):
    assert all(decision.reason for decision in plan.patterns.values())
    for planned in plan.layers:
        layer, verdicts = planned.layer, planned.fusions
        absent = {
            "vllm": {Fusion.STORE_KV, Fusion.GATHER_KV},
            "sglang": {Fusion.MOE_SILU_QUANT, Fusion.MOE_SUM},
        }[plan.launch.host]
        assert set(verdicts) == set(Fusion) - absent
        assert all(verdict.reason for verdict in verdicts.values())
        readers = {Fusion.INPUT_NORM_QUANT: layer.inputs}
        if layer.mla:
            readers[Fusion.Q_NORM_QUANT] = (layer.mla.q_b_proj,)
        for fusion, verdict in verdicts.items():
            assert (verdict.emits is not None) == (verdict.enabled and fusion in readers)
            if verdict.emits:
                lead, *others = readers[fusion]
                assert (verdict.emits, verdict.emits.quant) == (lead.accepts, lead.quant)
                assert plan.gpu.known
                assert plan.gpu.multiplies(lead.quant)
                for other in others:
                    if shares_input(lead, other):
                        assert other.accepts == verdict.emits
                    else:
                        assert f"{other.name} gets a 16-bit copy" in verdict.reason


@seeded
@given(models, pick(list(GPUS)), launches, st.booleans())
def test_any_config_on_any_gpu(config, gpu, options, aiter):
    try:
        explanation = configs.explained(config, gpu, aiter=aiter and GPUS[gpu].is_rocm, **options)
    except InputError as error:
        assert str(error).startswith("--") or "config.json: " in str(error)
    else:
        check(explanation.plan)


forms = pick(
    ["fp8-static", "fp8-token", "fp8-group128", "fp8-group128:tma", "fp8-group64", "mxfp4"]
)
projections = st.builds(
    Projection,
    name=pick(["q", "kv"]),
    quant=pick(Quant),
    accepts=st.none() | forms.map(Activation.parse),
)


@seeded
@given(
    st.lists(projections, max_size=2),
    projections,
    pick([*GPUS, "sm130"]),
    st.booleans(),
    st.frozensets(pick(Fusion), max_size=1),
)
def test_any_readers_an_adapter_may_describe(inputs, q_b_proj, gpu, compiled, disabled):
    mla = Mla(MlaShape(16, 384, 512, 128, 64, 128), Cache("other", "a test"), q_b_proj)
    layer = Layer(0, 1024, "bfloat16", tuple(inputs), mla)
    launch, kernels = Launch("vllm", FUSIONS, compiled), Kernels(quants=frozenset(Quant))
    check(decide([layer], by_architecture(gpu), launch, Settings(disable=disabled), kernels))
