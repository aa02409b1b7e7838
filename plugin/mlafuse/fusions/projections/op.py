"""`decode_prologue`: the one op that includes the projections."""

from collections.abc import Sequence

from torch import Tensor

from mlafuse.formats import Activation, CacheLayout, Ownership, Quant
from mlafuse.fusions.projections import launch, reference
from mlafuse.fusions.projections.call import Index, Prologue, Stage, check_stage, empty_scratch
from mlafuse.fusions.projections.index import flattened, indexing_of
from mlafuse.fusions.rope_store.call import Decode, RopeStore, check_rope_store, store_of
from mlafuse.runtime import arguments, checks
from mlafuse.runtime.arguments import EVERY_SLOT, layout_name
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp
from mlafuse.runtime.rotary import Rotary

OP = Op(
    name="decode_prologue",
    entry="decode_prologue",
    reference=reference.decode_prologue,
    launch=launch.decode_prologue,
    triton=None,
)


def decode_prologue(
    x: Tensor,
    a_proj: tuple[Tensor, Tensor | None, Activation | Quant | str],
    q_norm: tuple[Tensor, float],
    q_b_proj: tuple[Tensor, Tensor | None, Activation | Quant | str],
    kv_norm: tuple[Tensor, float],
    *,
    input_norm: tuple[Tensor, float] | None = None,
    residual: Tensor | None = None,
    positions: Tensor,
    cos_sin: Tensor | None,
    neox: bool = False,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
    layout: CacheLayout | str = CacheLayout.PLAIN,
    scale: Tensor | float | None = None,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = EVERY_SLOT,
    latent_out: Tensor | None = None,
    rope_out: Tensor | None = None,
    w_uk: Tensor,
    decode_query: Tensor,
    query_scale: Tensor | float | None = None,
    round_latent: bool = True,
    normed_out: Tensor | None = None,
    q_latent_out: Tensor | None = None,
    index: Index | None = None,
    overlap_next: bool = False,
) -> None:
    """A small decode batch from `x` [tokens, hidden] to attention, projections included.

    A norm is its weight and epsilon. Without `input_norm`, `x` is normed already; with it, a
    `residual` is added first, and receives the sum. A projection is its weight [outputs, inputs],
    the weight's scales, and the format of its input: fp8-group128 with a scale for each 128 x 128
    weights, fp8-token with one for each output, or none with None. `a_proj` makes the q latent,
    the kv latent and the RoPE key. `normed_out` and `q_latent_out` receive the first two norms.
    The rest is as in `rope_store`, except that tokens past `decode_query` get no query.

    `overlap_next` lets the next kernel start early. Set it only before `decode_attention`.
    """
    arguments.tensor("x", x)
    arguments.projection("a_proj", a_proj)
    arguments.projection("q_b_proj", q_b_proj)
    arguments.norm("q_norm", q_norm)
    arguments.norm("kv_norm", kv_norm)
    if input_norm is not None:
        arguments.norm("input_norm", input_norm)
    _DECODE_PROLOGUE(
        x=x,
        residual=residual,
        input_norm_weight=input_norm[0] if input_norm else None,
        input_eps=input_norm[1] if input_norm else 0.0,
        normed_out=normed_out,
        a_weight=a_proj[0],
        a_scale=a_proj[1],
        a_form=str(a_proj[2]),
        q_norm_weight=q_norm[0],
        q_eps=q_norm[1],
        q_latent_out=q_latent_out,
        q_weight=q_b_proj[0],
        q_scale=q_b_proj[1],
        q_form=str(q_b_proj[2]),
        kv_norm_weight=kv_norm[0],
        kv_eps=kv_norm[1],
        positions=positions,
        cos_sin=cos_sin,
        neox=neox,
        cache=cache,
        slots=slots,
        layout=layout_name(layout),
        scale=arguments.scale("scale", scale, x.device),
        ue8m0=ue8m0,
        fast_math=fast_math,
        ownership=arguments.ownership(ownership),
        latent_out=latent_out,
        rope_out=rope_out,
        round_latent=round_latent,
        w_uk=w_uk,
        decode_query=decode_query,
        query_scale=arguments.scale("query_scale", query_scale, x.device),
        overlap_next=overlap_next,
        **flattened(index),
    )


def _build(
    x: Tensor,
    residual: Tensor | None,
    input_norm_weight: Tensor | None,
    input_eps: float,
    normed_out: Tensor | None,
    a_weight: Tensor,
    a_scale: Tensor | None,
    a_form: str,
    q_norm_weight: Tensor,
    q_eps: float,
    q_latent_out: Tensor | None,
    q_weight: Tensor,
    q_scale: Tensor | None,
    q_form: str,
    kv_norm_weight: Tensor,
    kv_eps: float,
    positions: Tensor,
    cos_sin: Tensor | None,
    neox: bool,
    cache: Tensor | None,
    slots: Tensor | None,
    layout: str,
    scale: Tensor | None,
    ue8m0: bool,
    fast_math: bool,
    ownership: Sequence[int],
    latent_out: Tensor | None,
    rope_out: Tensor | None,
    round_latent: bool,
    w_uk: Tensor,
    decode_query: Tensor,
    query_scale: Tensor | None,
    overlap_next: bool,
    index_key_weight: Tensor | None,
    index_key_scale: Tensor | None,
    index_key_form: str,
    index_weights_proj: Tensor | None,
    index_weight: Tensor | None,
    index_scale: Tensor | None,
    index_form: str,
    index_norm_weight: Tensor | None,
    index_norm_bias: Tensor | None,
    index_eps: float,
    index_softmax_scale: float,
    index_cos_sin: Tensor | None,
    index_query_out: Tensor | None,
    index_weights_out: Tensor | None,
    index_neox: bool,
    index_hadamard: bool,
    index_ue8m0: bool,
    index_key_ue8m0: bool,
    index_cache: Tensor | None,
    index_slots: Tensor | None,
    index_selection: Tensor | None,
) -> Built:
    device, dtype = x.device, (x.dtype,)
    checks.expect("x", x, ("tokens", "hidden"), checks.HALVES, device)
    checks.expect("q_norm", q_norm_weight, ("q_latent",), dtype, device)
    checks.expect("w_uk", w_uk, ("heads", "nope", "latent"), dtype, device, dense=False)
    tokens, q_width, (heads, nope, width) = x.shape[0], q_norm_weight.shape[0], w_uk.shape
    checks.expect("kv_norm", kv_norm_weight, (width,), dtype, device)
    checks.epsilon("kv_norm", kv_eps, noun="an epsilon")
    if decode_query.dim() != 3 or decode_query.shape[2] < width or not heads:
        wanted = f"shape [decodes, heads, {width} + rope], with one head or more"
        raise checks.mismatch("decode_query", wanted, list(decode_query.shape))
    if input_norm_weight is None and not (residual is None and normed_out is None):
        raise checks.mismatch("input_norm", "a norm, since residual or normed_out is given", None)
    if residual is not None:
        checks.expect("residual", residual, x.shape, dtype, device)
        checks.writable("residual", residual)

    rope_width = decode_query.shape[2] - width
    rows, head_width = q_width + width + rope_width, nope + rope_width
    scratch = empty_scratch(x, rows)
    latents = scratch[: tokens * rows].view(tokens, rows)
    q_latent, latent, rope = latents.split_with_sizes((q_width, width, rope_width), 1)
    a_input = checks.input_format("a_proj", a_form).for_tokens(tokens)
    q_input = checks.input_format("q_b_proj", q_form).for_tokens(tokens)
    made: tuple[Tensor, ...] = (scratch,)
    if index_key_weight is not None and input_norm_weight is not None and normed_out is None:
        normed_out = x.new_empty(x.shape)  # The indexer reads it.
        made += (normed_out,)
    a = Stage(input_norm_weight, input_eps, normed_out, a_input, a_weight, a_scale)
    q_b = Stage(q_norm_weight, q_eps, q_latent_out, q_input, q_weight, q_scale)
    check_stage(a, x, rows, ("input_norm", "normed_out", "a_proj"))
    check_stage(q_b, q_latent, heads * head_width, ("q_norm", "q_latent_out", "q_b_proj"))
    store = store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    rotary = None if cos_sin is None else Rotary(positions, cos_sin, neox)
    query = x.new_empty(tokens, heads, head_width)  # only the reference writes it
    decode = Decode(w_uk, decode_query, query_scale)
    rest = RopeStore(
        latent=latent,
        rope=rope,
        store=store,
        weight=kv_norm_weight,
        eps=kv_eps,
        rotary=rotary,
        query=query,
        decode=decode,
        latent_out=latent_out,
        rope_out=rope_out,
        round_latent=round_latent,
    )
    check_rope_store(rest)
    indexing = None
    if index_key_weight is not None:
        key_proj = index_key_weight, index_key_scale, index_key_form
        projections = key_proj, index_weights_proj, (index_weight, index_scale, index_form)
        norm = index_norm_weight, index_norm_bias, index_eps
        outputs = index_query_out, index_weights_out
        rules = index_neox, index_hadamard, index_ue8m0, index_key_ue8m0
        places = index_cache, index_slots, index_selection
        index = Index._make(
            (*projections, *norm, index_softmax_scale, index_cos_sin, *outputs, *rules, *places)
        )
        normed = x if normed_out is None else normed_out
        indexing = indexing_of(index, normed=normed, q_normed=q_latent, positions=positions)
        made += (indexing.scratch,)
    call = Prologue(x, residual, a, latents, q_b, rest, made, indexing, overlap_next)
    return Built(call, size=tokens)


_OUTPUTS = "normed_out", "q_latent_out", "latent_out", "rope_out", "decode_query"
_INDEX_OUTPUTS = "index_query_out", "index_weights_out", "index_cache", "index_selection"
_DECODE_PROLOGUE = TorchOp(
    "decode_prologue",
    op=OP,
    build=_build,
    mutates=["residual", "cache", *_OUTPUTS, *_INDEX_OUTPUTS],
)
