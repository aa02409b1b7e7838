"""`decode_attention` beside vLLM's own kernels on a GPU. Run with -s to see the figures."""

import pytest
import torch

from fusions.test_attention import in_float64
from mlafuse import ops
from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.fusions.attention.bench import SOFTMAX_SCALE
from mlafuse.fusions.steps import Ours
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.workload import Inputs, Workload

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


@pytest.mark.parametrize("layout", [CacheLayout.PLAIN, CacheLayout.FP8])
@pytest.mark.parametrize(("requests", "context"), [(1, 1024), (16, 3000), (2, 32768)])
def test_it_is_no_further_from_float64_than_the_hosts_kernel(layout, requests, context):
    from mlafuse.hosts.vllm.peer import Separate

    work = Workload(
        hidden_size=7168,
        shape=MlaShape(16, 1536, 512, 128, 64, 128),
        quant=Quant.FP8_GROUP128,
        layout=layout,
        index_heads=None,
        fp8=torch.float8_e4m3fn,
        device=torch.device("cuda", 0),
        context=context,
    )
    given = Inputs(work, requests)
    (query, w_uv), (cache, table, lengths) = given.absorbed, given.contexts
    tensors = {"query": query, "w_uv": w_uv, "cache": cache, "context": ops.Context(table, lengths)}
    want = in_float64(tensors | {"layout": layout, "scale": 1, "softmax_scale": SOFTMAX_SCALE})
    ours = relative_error(Ours(work).decode_attention(given), want)
    hosts = relative_error(Separate(work).decode_attention(given).transpose(0, 1), want)
    print(f"\n{layout}, {requests} x {context}: ours {ours:.3%}, the host's {hosts:.3%}")
    # With 16 bits both round at the same three places, so either is ahead by chance.
    assert ours <= hosts * (1.05 if layout == CacheLayout.PLAIN else 1)
