import pytest
import torch

from mlafuse import ops
from tensors import assert_same_bytes, random


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "top_k", "width"),
    [(0, 8, 7168), (3, 8, 7168), (2, 9, 2560), (37, 1, 8), (1, 17, 1032)],
)
@pytest.mark.parametrize("with_shared", [True, False])
def test_it_rounds_the_whole_sum_once(
    device, by_reference, dtype, tokens, top_k, width, with_shared
):
    routed = random(device, tokens, top_k + 1, width + 8, dtype=dtype)[:, :top_k, :width]
    shared = random(device, tokens, width + 16, dtype=dtype)[:, 16:] if with_shared else None
    got = ops.moe_sum(routed, shared, routed_scale=2.5)
    exact = 2.5 * routed.double().sum(1) + (shared.double() if with_shared else 0)
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)
    with by_reference():
        assert_same_bytes(got, ops.moe_sum(routed, shared, routed_scale=2.5))


def test_a_padded_tokens_unwritten_rows_reach_no_other_token(device):
    routed, shared = random(device, 3, 4, 256), random(device, 3, 256)
    clean = ops.moe_sum(routed, shared)
    routed[1] = torch.nan
    got = ops.moe_sum(routed, shared)
    assert got[1].isnan().all()
    assert_same_bytes(got[::2], clean[::2])


@pytest.mark.gpu
def test_rows_past_four_gigabytes(by_reference):
    routed = torch.empty(3, 1 << 30, dtype=torch.bfloat16, device="cuda")[:, :512].normal_()
    got = ops.moe_sum(routed.unflatten(1, (2, 256)))
    with by_reference():
        assert_same_bytes(got, ops.moe_sum(routed.unflatten(1, (2, 256))))
