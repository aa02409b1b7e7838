import pytest
import torch

from mlafuse import ops
from tensors import assert_same_bytes


@pytest.mark.parametrize("tokens", [0, 1, 6, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("heads", "nope", "rope"),
    [(16, 128, 64), (128, 128, 64), (20, 192, 64), (40, 64, 32), (3, 256, 0)],
)
def test_keys(device, by_reference, tokens, dtype, heads, nope, rope):
    own = torch.randn(tokens, heads, nope + 128, device=device).to(dtype)[..., :nope]
    shared = torch.randn(tokens, 512 + rope, device=device).to(dtype)[:, 512:]
    keys = ops.concat_k(own, shared)
    assert keys.is_contiguous()
    assert torch.equal(keys[..., :nope], own)
    assert (keys[..., nope:] == shared[:, None]).all()
    with by_reference():
        assert_same_bytes(keys, ops.concat_k(own, shared))
