"""What a kernel's name says about its place in a layer. Only a few landmarks need to say anything.

One of the plugin's kernels declares its part with a word in its name or namespace, so a new kernel
needs no entry here: `mlafuse::moe::gate_up_kernel`, `mlafuse::decode_attention_kernel`.
"""

import re
from collections.abc import Collection
from enum import Enum, auto


class Role(Enum):
    HYPER_CONNECTION = auto()
    PROLOGUE = auto()
    SCORING = auto()
    ATTENTION = auto()
    OUTPUT = auto()
    EXPERTS = auto()
    EXPERTS_AND_NORM = auto()  # also does the norm before the experts, or the one after them
    NORM = auto()  # opens the prologue or the experts, or lies inside the prologue
    TOP_K = auto()  # selects tokens or experts, according to where it is
    PLAIN = auto()  # a GEMM, a quantiser or a copy: it belongs to the part that it runs in
    NEW = auto()  # says nothing, and stock does not run it


def _words(**patterns: str) -> dict[Role, re.Pattern[str]]:
    return {Role[role]: re.compile(text, re.IGNORECASE) for role, text in patterns.items()}


_NORM = "(?<!re)norm(?!al)"
# In each table the first match counts.
_PLUGIN_WORDS = _words(
    HYPER_CONNECTION="::hyper",
    EXPERTS="moe|expert|router|routing|silu",
    SCORING="scoring|score|select|logits",
    OUTPUT="(?<![a-z])(o_proj|w_uv|output)",
    ATTENTION="attention|attn|::prefill::",
    PROLOGUE="prologue|(?<![a-z])(a|q|index)_projection|::stage_kernel|rope|indexer|_kv_|concat_k",
    NORM=_NORM,
    TOP_K="top_?k",
)
_HOST_WORDS = _words(
    HYPER_CONNECTION="(?<![a-z])m?hc_",
    # DeepSeek-V4's compressors, which are named after the attention they feed, and SGLang's
    # kernels for that model's queries and keys.
    PROLOGUE="compress|flash_c(4|128)_|norm_rope_flashmla|fused_q_norm_rope",
    EXPERTS="moe|expert",
    SCORING="mqa_logits",
    ATTENTION="flash::|flash_fwd|attn|attention|fmha|BatchMLA|mla_(decode|combine|reduce)",
    NORM=_NORM,
    TOP_K="top_?k|convert_req_index|index_remap|transform_index",
    PLAIN="gem[mv]|nvjet|cublas|cutlass|quant|scale_1x128|at::native|mem(cpy|set)",
)
# All of a kernel's other words give way to these namespaces.
_NAMESPACES = _words(
    PROLOGUE="::window_projections::",
    ATTENTION="::window(_attention)?::",
    OUTPUT="::grouped(_output)?::",
)
_INDUCTOR = re.compile("triton_(poi|per|red|tem|for|unk)_")


def _function(name: str) -> str:
    """The name without template arguments, whose words say nothing about the kernel's job."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.sub(r"^std::enable_if<.*?>::type ", "", name)  # a return type
    return re.split("[<(]", name.removeprefix("cutlass::device_kernel<"))[0]


def role_of(name: str, *, stock_names: Collection[str]) -> Role:
    """`stock_names` are the kernels that the host runs without the plugin."""
    function = _function(name)
    if _INDUCTOR.match(function):
        # Inductor names a kernel after the ops around it too, so only its kind can be trusted.
        # The reductions in a layer that are wide enough to loop are the norms.
        return Role.NORM if function.startswith("triton_red_") else Role.PLAIN
    ours = "mlafuse" in function
    tables = (_NAMESPACES, _PLUGIN_WORDS) if ours else (_HOST_WORDS,)
    for role, words in (entry for table in tables for entry in table.items()):
        if words.search(function):
            also_norms = role == Role.EXPERTS and re.search(_NORM, function, re.IGNORECASE)
            return Role.EXPERTS_AND_NORM if also_norms else role
    return Role.PLAIN if name in stock_names and not ours else Role.NEW
