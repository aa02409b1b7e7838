"""Lets vLLM's Triton experts run whole on the CPU, by standing in for each kernel that they launch.

Everything above the kernels is vLLM's own, so a hook meets its real checks, buffers and strides.
"""

import collections
from unittest.mock import patch

import torch
from torch.nn.functional import silu

import vllm_on_cpu
from moe_blocks import quantised, widened

LAUNCHES = collections.Counter()


def counted(name, kernel):
    def launch(*arguments, **options):
        LAUNCHES[name] += 1
        return kernel(*arguments, **options)

    return launch


def _quantise(x, values, scales, size, floor, low, high, ue8m0, *_):
    groups = x.float().unflatten(1, (-1, size))
    exact = groups.abs().amax(-1).clamp(min=floor) / high
    scales.copy_(exact.log2().ceil().exp2() if ue8m0 else exact)
    values.copy_((groups * scales[..., None].reciprocal()).clamp(low, high).flatten(1))


def _silu(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(silu(gate) * up)


def _align(ids, block, experts, *_, **__):
    flat, order, owners = ids.flatten(), [], []
    for expert in flat[flat >= 0].unique().tolist():
        rows = (flat == expert).nonzero().flatten().tolist()
        order += rows + [len(flat)] * (-len(rows) % block)
        owners += [expert] * -(-len(rows) // block)
    return tuple(torch.tensor(part).int() for part in (order, owners, [len(order)]))


def _experts_gemm(a, b, _, c, bias, a_scales, b_scales, gains, order, owners, *sizes, **options):
    assert a.dtype == torch.float8_e4m3fn and a_scales.is_contiguous() and bias is None
    rows, block = c.view(-1, c.shape[-1]), options["BLOCK_SIZE_M"]
    x = a.float() * a_scales.repeat_interleave(128, 1)
    blocks = torch.arange(len(rows))[:, None] if order is None else order.long().view(-1, block)
    for taken, expert in zip(blocks, owners.tolist(), strict=True):
        taken = taken[taken < len(rows)]
        product = x[taken // options["top_k"]] @ widened(b[expert], b_scales[expert]).T
        if options["MUL_ROUTED_WEIGHT"]:
            product *= gains.flatten()[taken, None]
        rows[taken] = product.to(c.dtype)


def _deep_gemm(a, b, out, **_):
    out.copy_((a[0].float() * a[1].repeat_interleave(128, 1)) @ widened(*b).T)


def _swapped_gemm(input, weight, input_scale=None, weight_scale=None, out_dtype=torch.bfloat16):
    ready = input_scale is not None
    x = input.float() * input_scale.repeat_interleave(128, 1) if ready else quantised(input)
    return (x @ widened(weight, weight_scale).T).to(out_dtype)


def stand_in():
    """For the rest of the process. Keep what this returns, or torch forgets the kernels."""
    from vllm import _custom_ops
    from vllm.model_executor.kernels.linear.fp8 import deep_gemm, flashinfer
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.fused_moe.runner import moe_runner, shared_experts

    from mlafuse.hosts.vllm.blocks import block_gemm

    ops = vllm_on_cpu.stand_in_for_kernels()
    ops.impl("moe_forward_shared", moe_runner._moe_forward_shared, "CPU")
    hopper_gemm = flashinfer._dynamic_flashinfer_deepgemm_blockscale_gemm_impl
    ops.impl("dynamic_flashinfer_deepgemm_blockscale_gemm", hopper_gemm, "CPU")
    compiled = torch.library.Library("_C", "IMPL")
    compiled.impl("per_token_group_fp8_quant", counted("quantise", _quantise), "CPU")
    compiled.impl("silu_and_mul", counted("silu", _silu), "CPU")
    total = counted("sum", lambda rows, out, *_: out.copy_(rows.float().sum(1)))
    patch.object(_custom_ops, "moe_sum", total).start()
    by_grid = collections.defaultdict(lambda: counted("experts", _experts_gemm))
    patch.multiple(fused_moe, fused_moe_kernel=by_grid, moe_align_block_size=_align).start()
    for module in flashinfer, block_gemm:
        gemms = {"fp8_gemm_nt": _deep_gemm, "flashinfer_fp8_blockscale_gemm": _swapped_gemm}
        patch.multiple(module, **gemms).start()
    patch.object(deep_gemm.DeepGemmFp8BlockLinearKernel, "process_weights_after_loading").start()
    patch.object(shared_experts, "aux_stream", return_value=None).start()
    mm = torch.mm
    torch.mm = lambda x, weight, out_dtype=None: mm(x.to(out_dtype), weight.to(out_dtype))
    torch.cond = lambda condition, first, second, given: (first if condition else second)(*given)
    return compiled
