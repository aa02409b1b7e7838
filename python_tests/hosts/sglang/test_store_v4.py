"""`store_kv` writes the bytes of SGLang's own writers of DeepSeek-V4's cache.

SGLang never writes a row's pad byte, and its pool starts as zeros. So do these pages.
"""

import pytest
import torch

from posing import run_in_subprocess
from tensors import assert_same_bytes
from v4_rows import PAGE_BYTES, blank_pages, host_cases, store

pytestmark = pytest.mark.sglang


def _compare_with_the_triton_writer():
    from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
    from sglang.kernels.ops.kvcache.triton_store_cache import triton_fused_store_flashmla

    from vllm_on_cpu import round_as_a_gpu

    round_as_a_gpu()
    assert {size: KVLayout.V4.page_bytes(size) for size in PAGE_BYTES} == PAGE_BYTES
    cases = list(host_cases())
    for blocks, block_size, slots, keys in cases:
        got, want = (blank_pages(blocks, block_size, fill=0) for _ in "ab")
        triton_fused_store_flashmla(keys, want, slots, block_size)
        assert_same_bytes(store(got, block_size, slots, keys, magnitude_floor=1e-8), want)
        assert not torch.equal(store(got, block_size, slots, keys), want)
    return len(cases)


def test_the_reference_equals_the_triton_writer_under_its_own_floor():
    assert run_in_subprocess(_compare_with_the_triton_writer, env={"TRITON_INTERPRET": "1"}) == 4


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="on ROCm SGLang takes its Triton writer")
def test_the_kernel_equals_the_cuda_writer():
    from sglang.kernels.ops.attention.dsv4.attn import fused_store_cache

    for blocks, block_size, slots, keys in host_cases():
        got, want = (blank_pages(blocks, block_size, "cuda", fill=0) for _ in "ab")
        fused_store_cache(keys.cuda(), want, slots.cuda(), page_size=block_size, type="flashmla")
        assert_same_bytes(store(got, block_size, slots, keys), want)
