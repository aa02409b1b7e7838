"""Our norm's FP8 values and scales are those that SGLang's own kernels make of the same norm."""

import pytest
import torch

from mlafuse import ops
from tensors import assert_same_bytes

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]


def by_the_host(form, x):
    from sglang.kernels.ops.quantization import fp8_kernel

    if form.startswith("fp8-token"):
        return fp8_kernel.sglang_per_token_quant_fp8(x)
    if "ue8m0" in form:
        return fp8_kernel.sglang_per_token_group_quant_fp8(x, 128, scale_ue8m0=True)
    return fp8_kernel.sglang_per_token_group_quant_fp8(
        x, 128, column_major_scales=True, scale_tma_aligned=True
    )


@pytest.mark.parametrize("tokens", [3, 4099])
@pytest.mark.parametrize("width", [1536, 7168])
@pytest.mark.parametrize(
    "form",
    ["fp8-group128:tma:fast_group", "fp8-group128:tma:ue8m0:fast_group", "fp8-token:fast_token"],
)
def test_bytes_equal_the_hosts(form, width, tokens):
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
    x[1, :128] = 0
    weight = (torch.randn(width) * torch.logspace(-3, 3, width)).to(x)
    values, scales, normed = ops.norm_quant(x, weight, 1e-6, form, keep_normed=True)
    want, want_scales = by_the_host(form, normed)
    assert_same_bytes(scales, want_scales)
    assert_same_bytes(values, want)
    if "ue8m0" not in form:
        assert scales.stride() == want_scales.stride()
