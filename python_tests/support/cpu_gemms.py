"""Importing this makes torch multiply 16-bit matrices in float32 on the CPU.

Without bfloat16 instructions, torch's own loops take up to 200 times as long. They also sum in
float32 and round once, so only the order of the sum changes.
"""

import warnings

import torch

_HALVES = torch.bfloat16, torch.float16
_FEW_ROWS = 16  # With fewer, torch's dot products cost less than widening the weights does.
_LIBRARY = torch.library.Library("aten", "IMPL")


def _widen(name):
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")

    def multiply(keys, left, right, **options):
        out = options.get("out", left)
        slow = left.dim() > 1 and (left.shape[-2] >= _FEW_ROWS or right.stride()[-2:-1] != (1,))
        if not (slow and left.dtype == right.dtype == out.dtype and left.dtype in _HALVES):
            return kernel.call_boxed(keys, left, right, **options)
        product = getattr(torch, name.removesuffix(".out"))(left.float(), right.float())
        return out.resize_(product.shape).copy_(product) if options else product.to(left.dtype)

    _LIBRARY.impl(name, multiply, "CPU", with_keyset=True)


with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
    for _name in "mm", "mm.out", "bmm", "bmm.out":
        _widen(_name)
