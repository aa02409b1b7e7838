"""The ways to start each host, with and without the plugin."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from whole_step.ranks import Rank, Trait

# The launch whose figures are the headline: the plugin on, and no other flag.
HEADLINE = "mlafuse"
# The same with an FP8 KV cache.
HEADLINE_FP8 = "mlafuse-fp8"
# For each of the two, the stock launch with the same flags.
STOCK_TWINS = {HEADLINE: "default", HEADLINE_FP8: "fp8"}


@dataclass(frozen=True)
class Launch:
    """What a user adds to the host's defaults."""

    title: str
    plugin: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    needs: tuple[Trait, ...] = ()

    def suits(self, rank: Rank) -> bool:
        """Whether the launch is timed for this model."""
        return rank.traits.issuperset(self.needs)


@dataclass(frozen=True)
class Host:
    """A host's launches, the most important first, and its `Driver` as "module:class"."""

    title: str
    driver: str
    launches: Mapping[str, Launch]


_DEFAULT = Launch(title="Default")
_MLAFUSE = Launch(title="mlafuse", plugin=True)
_DEEP_GEMM = Launch(
    title="DeepGEMM", arguments={"linear_backend": "deep_gemm"}, needs=(Trait.FP8_LINEARS,)
)
# These fusions are compiler passes, and vLLM does not compile sparse models. They need DeepGEMM
# because Hopper's default block GEMM hides its quantiser from them.
_OPT_IN = Launch(
    title="Opt-in fusions, DeepGEMM",
    needs=(Trait.DENSE,),
    arguments={
        "linear_backend": "deep_gemm",
        "compilation_config": {
            "pass_config": {
                "fuse_norm_quant": True,
                "fuse_act_quant": True,
                "fuse_attn_quant": True,
                "fuse_rope_kvcache_cat_mla": True,
            },
            "use_inductor_graph_partition": True,
            "custom_ops": ["+quant_fp8"],
        },
    },
)
# DeepSeek-V4 gets SGLang's other GEMMs only if they are asked for by name, to keep its run short.
_MLA_IN_FP8 = (Trait.MLA, Trait.FP8_LINEARS)
_GEMV = Launch(title="GEMV", environment={"SGLANG_ENABLE_FP8_BLOCK_GEMV": "1"}, needs=_MLA_IN_FP8)
# On Hopper, SGLang's defaults for DeepSeek-V4 are FlashInfer's experts and a wo_a of 16 bits.
_MARLIN = Launch(
    title="Marlin's experts", arguments={"moe_runner_backend": "marlin"}, needs=(Trait.WINDOWED,)
)
# The plugin's grouped_output needs the FP8 wo_a.
_FP8_WO_A = Launch(
    title="FP8 wo_a", environment={"SGLANG_OPT_FP8_WO_A_GEMM": "1"}, needs=(Trait.WINDOWED,)
)


def _with_an_fp8_cache(dtype: str) -> dict[str, Launch]:
    """The host chooses the attention back end. DeepSeek-V4 has no other cache."""
    stock = Launch(title="FP8 cache", arguments={"kv_cache_dtype": dtype}, needs=(Trait.MLA,))
    return {HEADLINE_FP8: replace(stock, title="mlafuse, FP8 cache", plugin=True), "fp8": stock}


HOSTS = {
    "vllm": Host(
        title="vLLM",
        driver="whole_step.vllm_driver:VllmDriver",
        launches={
            "default": _DEFAULT,
            HEADLINE: _MLAFUSE,
            "opt-in": _OPT_IN,
            **_with_an_fp8_cache("fp8"),
            "mlafuse-opt-in": replace(
                _OPT_IN, title="mlafuse, opt-in fusions, DeepGEMM", plugin=True
            ),
            "prologue-opt-in": replace(
                _OPT_IN,
                title="mlafuse's prologue alone, opt-in fusions, DeepGEMM",
                plugin=True,
                environment={"MLAFUSE_DISABLE": "moe_block,dense_mlp,decode_attention,o_proj"},
                needs=(Trait.DENSE, Trait.FP8_LINEARS),
            ),
            "deep-gemm": _DEEP_GEMM,
            "mlafuse-deep-gemm": replace(
                _DEEP_GEMM,
                title="mlafuse, DeepGEMM",
                plugin=True,
                needs=(Trait.SPARSE, Trait.FP8_LINEARS),
            ),
            # On Hopper, Humming multiplies these by default.
            "marlin": Launch(
                title="Marlin's experts",
                arguments={"moe_backend": "marlin"},
                needs=(Trait.FOUR_BIT_EXPERTS,),
            ),
        },
    ),
    "sglang": Host(
        title="SGLang",
        driver="whole_step.sglang_driver:SglangDriver",
        launches={
            "default": _DEFAULT,
            HEADLINE: _MLAFUSE,
            "gemv": _GEMV,
            **_with_an_fp8_cache("fp8_e4m3"),
            "triton-prefill": Launch(
                title="Triton's sparse prefill, 4 tokens together",
                arguments={"dsa_prefill_backend": "triton_sparse_mla", "dsa_triton_union": 4},
                needs=(Trait.MLA, Trait.SPARSE),
            ),
            "mlafuse-gemv": replace(_GEMV, title="mlafuse, GEMV", plugin=True),
            # Beside its default, DeepGEMM, these are the block-FP8 GEMMs that it has for Hopper.
            "flashinfer-gemm": Launch(
                title="FlashInfer's GEMM",
                arguments={"fp8_gemm_runner_backend": "flashinfer_deepgemm"},
                needs=_MLA_IN_FP8,
            ),
            "triton-gemm": Launch(
                title="Triton's GEMM",
                arguments={"fp8_gemm_runner_backend": "triton"},
                needs=_MLA_IN_FP8,
            ),
            "wo-a": _FP8_WO_A,
            "mlafuse-wo-a": replace(_FP8_WO_A, title="mlafuse, FP8 wo_a", plugin=True),
            "marlin": _MARLIN,
            "mlafuse-marlin": replace(_MARLIN, title="mlafuse, Marlin's experts", plugin=True),
        },
    ),
}
