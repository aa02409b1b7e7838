"""Finds vLLM's quantisers in a graph: as custom ops, inside a GEMM's op, or as inline PyTorch."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.platforms import current_platform

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.formats.activation import GROUP_QUANTS
from mlafuse.hosts.vllm.blocks import block_gemm  # noqa: F401  (defines the op)
from mlafuse.hosts.vllm.blocks.linears import swap_ab_form
from mlafuse.hosts.vllm.passes.graphs import (
    aten,
    before_reshapes,
    call,
    match,
    output,
    substitute,
    value,
)
from mlafuse.hosts.vllm.passes.norm_quant import QuantNode
from mlafuse.plan.facts import Pattern
from mlafuse.runtime.quantiser import FP8_DTYPES

_OPS = {
    Pattern.STATIC: "_C::static_scaled_fp8_quant",
    Pattern.TOKEN: "_C::dynamic_per_token_scaled_fp8_quant",
    Pattern.GROUP: "_C::per_token_group_fp8_quant",
    Pattern.PACKED: "_C::per_token_group_fp8_quant_packed",
    Pattern.MXFP8: "vllm::mxfp8_quantize",
    Pattern.MXFP4: "vllm::rocm_aiter_mxfp4_gemm_dynamic_quant",
    Pattern.NVFP4: "_C::scaled_fp4_quant",
}
_PATTERNS = {name: pattern for pattern, name in _OPS.items()}
_SWAP_AB_OP = "vllm::dynamic_flashinfer_deepgemm_blockscale_gemm"
_cast = torch.ops.prims.convert_element_type.default


def available() -> frozenset[Pattern]:
    """The patterns whose op this build of vLLM has."""
    names = {pattern: name.split("::") for pattern, name in _OPS.items()}
    found = {kind for kind, (space, op) in names.items() if hasattr(getattr(torch.ops, space), op)}
    # On ROCm, some MXFP8 GEMMs quantise inside an op that takes nothing ready made.
    return frozenset(found - {Pattern.MXFP8} if current_platform.is_rocm() else found)


def find(graph: fx.Graph) -> Iterator[QuantNode]:
    """Every quantiser whose bytes `norm_quant` can make."""
    for node in graph.nodes:
        found = None
        if node.target is auto_functionalized:
            found = _custom_op(node)
        elif node.target is _cast and node.args[1] in FP8_DTYPES:
            found = _inline(node)
        elif _name(node.target) == _SWAP_AB_OP:
            found = _inside_gemm(node)
        elif _name(node.target) == _OPS[Pattern.MXFP8]:
            found = _mxfp8(node)
        elif _name(node.target) == _OPS[Pattern.MXFP4]:
            found = _inside_aiter_gemm(node)
        if found:
            yield found


def _name(target: Any) -> str | None:
    return target._schema.name if isinstance(target, torch._ops.OpOverload) else None


def _arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    target: Any = node.target
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _replacing(
    x: fx.Node,
    form: Activation,
    values: fx.Node,
    scales: fx.Node | None = None,
    static_scale: fx.Node | None = None,
) -> QuantNode:
    def rewire(new_values: fx.Node, new_scales: fx.Node) -> None:
        substitute(values, new_values)
        substitute(scales, new_scales)

    source = static_scale and before_reshapes(static_scale)
    dtype = torch.float8_e4m3fn if form.quant.is_fp4 else value(values).dtype
    return QuantNode(x, form, dtype, source, rewire)


def _custom_op(node: fx.Node) -> QuantNode | None:
    pattern, values = _PATTERNS.get(_name(node.args[0]) or ""), output(node, 1)
    if pattern == Pattern.NVFP4:
        return _nvfp4(node)
    if pattern is None or values is None or value(values).dtype not in FP8_DTYPES:
        return None
    given: dict[str, Any] = dict(node.kwargs)
    x, limit = given["input"], FP8_DTYPES[value(values).dtype]
    if value(x).dim() != 2 or value(values).shape != value(x).shape:  # padded rows
        return None
    if pattern == Pattern.STATIC:
        return _replacing(x, Activation(Quant.FP8_STATIC), values, static_scale=given["scale"])
    if pattern == Pattern.TOKEN:
        form = Activation(Quant.FP8_TOKEN)
        return None if given["scale_ub"] else _replacing(x, form, values, output(node, 2))
    quant = GROUP_QUANTS.get(given["group_size"])
    if not quant or (given["eps"], given["fp8_min"], given["fp8_max"]) != (1e-10, -limit, limit):
        return None
    if pattern == Pattern.PACKED:
        form = Activation(quant, ScaleLayout.PACKED, ue8m0=True)
    else:
        column = ScaleLayout.TMA if given["dummy_is_tma_aligned"] else ScaleLayout.COLUMN
        layout = column if given["dummy_is_scale_transposed"] else ScaleLayout.ROW
        form = Activation(quant, layout, given["scale_ue8m0"])
    return _replacing(x, form, values, output(node, 2))


def _nvfp4(node: fx.Node) -> QuantNode | None:
    given: dict[str, Any] = dict(node.kwargs)
    x, values, words = given["input"], output(node, 1), output(node, 2)
    if not (values and words and given["is_sf_swizzled_layout"]) or len(words.users) != 1:
        return None
    # The op writes four scales to a word, and its caller views them as FP8 again.
    (scales,) = words.users
    padded = 2 * value(values).shape[1] != value(x).shape[1]
    if padded or not match(scales, (aten.view.dtype, "words", torch.float8_e4m3fn), {}):
        return None
    form = Activation(Quant.NVFP4, ScaleLayout.SWIZZLED)
    return _replacing(x, form, values, scales, given["input_scale"])


def _mxfp8(node: fx.Node) -> QuantNode | None:
    given, values = _arguments(node), output(node, 0)
    if values is None or value(given["x"]).dim() != 2 or given["alignment"] not in (0, 32):
        return None
    layout = ScaleLayout.SWIZZLED if given["is_sf_swizzled_layout"] else ScaleLayout.ROW
    return _replacing(given["x"], Activation(Quant.MXFP8, layout), values, output(node, 1))


def _inside_aiter_gemm(node: fx.Node) -> QuantNode | None:
    """The op skips its quantiser if it is given scales. Its assembly GEMM has another quantiser."""
    given = _arguments(node)
    own_way = given["rocm_use_aiter_fp4_asm_gemm"] or given["hadamard_rotate"]
    if own_way or given["x_scales"] is not None or value(given["x"]).dim() != 2:
        return None

    def rewire(values: fx.Node, scales: fx.Node) -> None:
        arguments = given | {"x": values, "x_scales": scales}
        with node.graph.inserting_before(node):
            node.replace_all_uses_with(call(node.graph, node.target, *arguments.values()))

    return QuantNode(given["x"], Activation(Quant.MXFP4), torch.float8_e4m3fn, None, rewire)


def _inside_gemm(node: fx.Node) -> QuantNode | None:
    arguments: tuple[Any, ...] = node.args
    x, weight, weight_scales, group_size, ue8m0 = arguments

    def rewire(values: fx.Node, scales: fx.Node) -> None:
        target = torch.ops.mlafuse.vllm_block_gemm.default
        with node.graph.inserting_before(node):
            product = call(node.graph, target, values, scales, weight, weight_scales, ue8m0)
        node.replace_all_uses_with(product)

    form = swap_ab_form(ue8m0)
    return QuantNode(x, form, torch.float8_e4m3fn, None, rewire) if group_size == 128 else None


def _inline(node: fx.Node) -> QuantNode | None:
    """`node` is a cast to FP8."""
    limit = FP8_DTYPES[value(node).dtype]

    def scale_of(magnitude: tuple[Any, ...]) -> tuple[Any, ...]:
        quotient = aten.div.Tensor, (_cast, magnitude, torch.float32), limit
        return aten.clamp_min.default, quotient, 1 / (512 * limit)

    def clamped(scaled: tuple[Any, ...]) -> dict[str, Any]:
        bound: dict[str, Any] = {}
        pattern = aten.clamp_max.default, (aten.clamp_min.default, scaled, -limit), limit
        return bound if match(node.args[0], pattern, bound) else {}

    if got := clamped(
        (aten.mul.Tensor, (_cast, "x", torch.float32), (aten.reciprocal.default, "s"))
    ):
        x, scale = got["x"], got["s"]
        largest = aten.unsqueeze.default, (aten.amax.default, (aten.abs.default, "x"), [-1]), -1
        if match(scale, scale_of(largest), {"x": x}):
            return _replacing(x, Activation(Quant.FP8_TOKEN, rule=Rule.RECIPROCAL), node, scale)
        return _replacing(x, Activation(Quant.FP8_STATIC), node, static_scale=scale)
    if not (got := clamped((aten.div.Tensor, "groups", "s"))):
        return None
    groups, scale = got["groups"], got["s"]
    plain = scale_of((aten.amax.default, "sizes", [-1], True))
    rounded = aten.exp2.default, (aten.ceil.default, (aten.log2.default, plain))
    ue8m0 = match(scale, rounded, got)
    if not (ue8m0 or match(scale, plain, got)):
        return None
    if not match(_before_nan_to_num(got["sizes"]), (aten.abs.default, "groups"), got):
        return None
    x, (*_, count, size) = before_reshapes(groups), value(groups).shape
    if value(groups).dim() != 3 or size not in GROUP_QUANTS or count * size != value(x).shape[-1]:
        return None
    transposed = _transposed(scale)
    layout = ScaleLayout.COLUMN if transposed else ScaleLayout.ROW
    form = Activation(GROUP_QUANTS[size], layout, ue8m0, Rule.FLOORED)
    return _replacing(x, form, node, transposed or scale)


def _before_nan_to_num(node: fx.Node) -> fx.Node:
    """The input of a decomposed `nan_to_num`, or else `node`. Our scales pass over NaN too."""
    inner, tests = node, []
    while inner.target is aten.where.self:
        tests.append(inner.all_input_nodes[0])
        inner = inner.all_input_nodes[-1]
    patterns: list[Any] = [(aten.isnan.default, "x")]
    for operand, end in itertools.product(
        ("x", (_cast, "x", torch.float32)), (-math.inf, math.inf)
    ):
        patterns.append((aten.eq.Scalar, operand, end))
    known = all(any(match(test, pattern, {"x": inner}) for pattern in patterns) for test in tests)
    return inner if known else node


def _transposed(scale: fx.Node) -> fx.Node | None:
    """The column-major copy of inline group scales, if one is made."""
    copy = aten.clone.default, (aten.permute.default, (aten.squeeze.dim, "s", -1), [1, 0])
    permutes = scale.graph.find_nodes(op="call_function", target=aten.permute.default)
    pattern = aten.permute.default, copy, [1, 0]
    return next((permute for permute in permutes if match(permute, pattern, {"s": scale})), None)
