"""`store_kv` writes the bytes of vLLM's own writers of DeepSeek-V4's cache."""

import pytest
import torch

from posing import run_in_subprocess
from tensors import assert_same_bytes
from v4_rows import blank_pages, host_cases, store, varied_keys

pytestmark = pytest.mark.vllm


def _compare_with_the_triton_writer():
    from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache

    from vllm_on_cpu import round_as_a_gpu

    round_as_a_gpu()
    cases = [*host_cases(), (2, 2, torch.tensor([3, -1, 0]), varied_keys(5))]
    for blocks, block_size, slots, keys in cases:
        want = blank_pages(blocks, block_size)
        quantize_and_insert_k_cache(keys, want, slots, block_size)
        assert_same_bytes(store(blank_pages(blocks, block_size), block_size, slots, keys), want)
    return len(cases)


def test_the_reference_equals_the_triton_writer():
    assert run_in_subprocess(_compare_with_the_triton_writer, env={"TRITON_INTERPRET": "1"}) == 5


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="the cache's FP8 type depends on the AMD GPU")
def test_the_kernel_equals_the_windows_cuda_writer():
    import vllm._custom_ops  # noqa: F401  It loads the kernels.

    insert = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
    no_rotation = torch.tensor([[1.0] * 32 + [0.0] * 32], device="cuda")
    for blocks, block_size, slots, keys in host_cases():
        keys[:, 448:] = torch.rand(len(keys), 64) + 1  # A rotation by 0 can change a zero's sign.
        slots[1] = -1
        keys, slots = keys.cuda(), slots.cuda()
        got, want = (blank_pages(blocks, block_size, "cuda") for _ in "ab")
        query, positions = keys.new_ones(len(keys), 64, 512), torch.zeros_like(slots)
        insert(query, keys, want, slots, positions, no_rotation, 64, 1e-6, block_size)
        assert_same_bytes(store(got, block_size, slots, keys), want)
