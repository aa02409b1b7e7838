"""`decode_prologue`: the one op that includes the projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlafuse.errors import InputError
from mlafuse.formats import Activation
from mlafuse.ops import backends, calls, checks, registry
from mlafuse.ops.native import Native
from mlafuse.ops.prologue import kernels, reference
from mlafuse.ops.prologue.call import Prologue, Stage, check_stage, empty_scratch

_HALVES = (torch.bfloat16, torch.float16)


def _form(name: str, text: str, tokens: int) -> Activation:
    try:
        return Activation.parse(text).for_tokens(tokens)
    except InputError as error:
        raise InputError(f"{name}'s {error}") from None


def _decode_prologue(
    real: bool,
    x: Tensor,
    residual: Tensor | None,
    input_gain: Tensor | None,
    input_eps: float,
    normed_out: Tensor | None,
    a_weight: Tensor,
    a_scale: Tensor | None,
    a_form: str,
    q_gain: Tensor,
    q_eps: float,
    q_latent_out: Tensor | None,
    q_weight: Tensor,
    q_scale: Tensor | None,
    q_form: str,
    kv_gain: Tensor,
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
) -> Tensor:
    device, dtype = x.device, (x.dtype,)
    checks.expect("x", x, ("tokens", "hidden"), _HALVES, device)
    checks.expect("q_norm", q_gain, ("q_latent",), dtype, device)
    checks.expect("w_uk", w_uk, ("heads", "nope", "latent"), dtype, device, dense=False)
    tokens, q_width, (heads, nope, width) = x.shape[0], q_gain.shape[0], w_uk.shape
    checks.expect("kv_norm", kv_gain, (width,), dtype, device)
    checks.epsilon("kv_norm", kv_eps, noun="an epsilon")
    if decode_query.dim() != 3 or decode_query.shape[2] < width or not heads:
        wanted = f"shape [decodes, heads, {width} + rope], with one head or more"
        raise checks.mismatch("decode_query", wanted, list(decode_query.shape))
    if input_gain is None and not (residual is None and normed_out is None):
        raise checks.mismatch("input_norm", "a norm, since residual or normed_out is given", None)
    if residual is not None:
        checks.expect("residual", residual, x.shape, dtype, device)
        checks.writable("residual", residual)

    rope_width = decode_query.shape[2] - width
    rows, head_width = q_width + width + rope_width, nope + rope_width
    scratch = empty_scratch(x, rows)
    latents = scratch[: tokens * rows].view(tokens, rows)
    q_latent, latent, rope = latents.split_with_sizes((q_width, width, rope_width), 1)
    forms = _form("a_proj", a_form, tokens), _form("q_b_proj", q_form, tokens)
    a = Stage(input_gain, input_eps, normed_out, forms[0], a_weight, a_scale)
    q_b = Stage(q_gain, q_eps, q_latent_out, forms[1], q_weight, q_scale)
    check_stage(a, x, rows, ("input_norm", "normed_out", "a_proj"))
    check_stage(q_b, q_latent, heads * head_width, ("q_norm", "q_latent_out", "q_b_proj"))
    store = registry.store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    rotary = None if cos_sin is None else calls.Rotary(positions, cos_sin, neox)
    query = x.new_empty(tokens, heads, head_width)  # only the reference writes it
    decode = calls.Decode(w_uk, decode_query, query_scale)
    outputs = latent_out, rope_out, round_latent
    rest = calls.RopeStore(latent, rope, store, kv_gain, kv_eps, rotary, query, decode, *outputs)
    checks.rope_store(rest)
    if real and tokens:
        call = Prologue(x, residual, a, latents, q_b, rest, scratch)
        backend = backends.for_device(device)
        if isinstance(backend, Native):
            kernels.decode_prologue(backend, call)
        else:
            reference.decode_prologue(call)
    return scratch


# It returns its scratch memory, so that a replayed launch allocates that anew.
registry.define(
    "decode_prologue(Tensor x, Tensor(a!)? residual, Tensor? input_gain, float input_eps,"
    " Tensor(b!)? normed_out, Tensor a_weight, Tensor? a_scale, str a_form, Tensor q_gain,"
    " float q_eps, Tensor(c!)? q_latent_out, Tensor q_weight, Tensor? q_scale, str q_form,"
    " Tensor kv_gain, float kv_eps, Tensor positions, Tensor? cos_sin, bool neox,"
    " Tensor(d!)? cache, Tensor? slots, str layout, Tensor? scale, bool ue8m0, bool fast_math,"
    " int[] ownership, Tensor(e!)? latent_out, Tensor(f!)? rope_out, bool round_latent,"
    " Tensor w_uk, Tensor(g!) decode_query, Tensor? query_scale) -> Tensor",
    _decode_prologue,
)
