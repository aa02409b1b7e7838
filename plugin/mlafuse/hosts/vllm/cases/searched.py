"""The norms that only the FX pass finds, such as those before an MLP or in a model without MLA.

Which norm feeds which linear layer is known only once vLLM has traced the model. So every linear
layer that is as wide as some norm reads our output here, through its real GEMM, and the pass may
then emit only the widths and formats that were tried.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm import ir
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from mlafuse.formats import Activation, Quant
from mlafuse.formats.shape import norm_refusal
from mlafuse.fusions import Fusion
from mlafuse.hosts.vllm import describe
from mlafuse.hosts.vllm.blocks import linears, norms
from mlafuse.hosts.vllm.cases.batch import Batch, batches
from mlafuse.hosts.vllm.passes import compilation
from mlafuse.hosts.vllm.passes.compilation import AllowedNorm
from mlafuse.plan import Plan
from mlafuse.plan.patterns import pattern_of
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Kinds, Results, activations, kept

_EPS = 1e-6


@dataclass(frozen=True)
class Site:
    """A linear layer, and a norm that could stand before it."""

    name: str
    linear: Any
    lender: Any  # a norm module of that width, which lends its weight
    norm: AllowedNorm


def sites(described: describe.Description, plan: Plan, config: Any) -> Iterator[Site]:
    """Where the FX pass may fuse under `plan`."""
    if not plan.launch.compiled:
        return
    hidden_size, q_lora_rank = config.model_config.get_hidden_size(), compilation.q_rank(config)
    lenders = {
        len(module.weight): module for module in described.modules.values() if _is_norm(module)
    }
    for name, linear in described.modules.items():
        if not (form := _form(name, linear, plan)) or linear.input_size not in lenders:
            continue
        width = linear.input_size
        if norm_refusal(name, width, form.quant.span):
            continue
        fits = {
            Fusion.Q_NORM_QUANT: width == q_lora_rank,
            Fusion.INPUT_NORM_QUANT: width != q_lora_rank or width == hidden_size,
        }
        for fusion in (site for site in fits if fits[site] and site in plan.by_pattern):
            yield Site(name, linear, lenders[width], AllowedNorm(fusion, width, str(form)))
    for decoder, planned in zip(described.layers, plan.layers, strict=True):
        if planned.fusions[Fusion.INPUT_NORM].enabled and _is_norm(decoder.input_layernorm):
            (reader, *_), lender = describe.input_linears(decoder).values(), decoder.input_layernorm
            plain = AllowedNorm(Fusion.INPUT_NORM, len(lender.weight), str(Activation(Quant.NONE)))
            yield Site(reader.prefix, reader, lender, plain)


def cases(
    described: describe.Description, plan: Plan, config: Any, device: torch.device
) -> Iterator[Case]:
    """Each site, except the later ones of a kind that their own layer's cases reach."""
    reached = {
        linear
        for decoder, planned in zip(described.layers, plan.layers, strict=True)
        if planned.fusions[Fusion.PROJECTIONS].enabled
        for linear in describe.norm_readers(decoder).values()
    }
    kinds, tried = Kinds(), set()
    for site in sites(described, plan, config):
        kind = site.norm, type(linears.kernel_of(site.linear))
        if kind in tried and site.linear in reached:
            continue
        sizes = batches(kinds, kind, config, device)
        allowed = tolerance([Activation.parse(site.norm.form).quant])
        for batch in sizes[-1:] if kind in tried else sizes:
            label = f"a norm before {site.name} with {batch.tokens} tokens"
            yield Case(label, frozenset({site.norm.fusion}), allowed, partial(_run, site, batch))
        tried.add(kind)


def _is_norm(module: Any) -> bool:
    weight = getattr(module, "weight", None) if "Norm" in type(module).__name__ else None
    return isinstance(weight, torch.Tensor) and weight.dim() == 1


def _form(name: str, linear: Any, plan: Plan) -> Activation | None:
    """What the pass would hand this module, if it is a linear layer that a traced norm can feed."""
    if not isinstance(linear, LinearBase) or isinstance(linear, RowParallelLinear):
        return None
    # `kv_b_proj` runs inside the attention op, and gathering an output is a collective.
    if name.endswith("kv_b_proj") or getattr(linear, "gather_output", False):
        return None
    form = linears.describe_projection(name, linear).accepts
    pattern = form and pattern_of(form)
    usable = pattern and plan.patterns[pattern].enabled and not linears.wrapped(linear)
    return form if usable else None


def _run(site: Site, batch: Batch) -> Results:
    """By our op if the pass is now allowed to put it in, and otherwise by the ops that it seeks."""
    x, residual = activations(batch.tokens, site.norm.width, batch.like(), seed=0), None
    if site.norm.fusion != Fusion.Q_NORM_QUANT:
        residual = activations(batch.tokens, site.norm.width, x, seed=1)
    with batch.running([site.lender, site.linear]) as scratch:
        weight, form = site.lender.weight.data, Activation.parse(site.norm.form)
        if site.norm in compilation.allowed_norms(batch.config):
            quantises = form.quant != Quant.NONE
            emit = norms.emitter(form, [site.linear], [], scratch) if quantises else norms.plain
            normed = emit(x, weight, _EPS, residual)
        elif residual is None:
            normed = ir.ops.rms_norm(x, weight, _EPS)
        else:
            normed, residual = ir.ops.fused_add_rms_norm(x, residual, weight, _EPS)
        product = site.linear(normed)
    results = {"product": product[0] if isinstance(product, tuple) else product}
    return kept(results if residual is None else results | {"residual": residual})
