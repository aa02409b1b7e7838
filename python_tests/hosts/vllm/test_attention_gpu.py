"""Our attention beside vLLM's own kernels on a GPU. Run with -s to see the figures."""

import pytest
import torch

from fusions import test_sparse_attention
from fusions.test_attention import in_float64
from mlafuse import ops
from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.fusions.attention.bench import SOFTMAX_SCALE
from mlafuse.fusions.steps import Ours
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.workload import Inputs, Workload

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def workload(layout, *, heads, context):
    return Workload(
        hidden_size=7168,
        shape=MlaShape(heads, 1536, 512, 128, 64, 128),
        quant=Quant.FP8_GROUP128,
        layout=layout,
        index_heads=None,
        fp8=torch.float8_e4m3fn,
        device=torch.device("cuda", 0),
        context=context,
    )


@pytest.mark.parametrize("layout", [CacheLayout.PLAIN, CacheLayout.FP8])
@pytest.mark.parametrize(("requests", "context"), [(1, 1024), (16, 3000), (2, 32768)])
def test_it_is_no_further_from_float64_than_the_hosts_kernel(layout, requests, context):
    from mlafuse.hosts.vllm.peer import Separate

    work = workload(layout, heads=16, context=context)
    given = Inputs(work, requests)
    (query, w_uv), (cache, table, lengths) = given.absorbed, given.contexts
    tensors = {"query": query, "w_uv": w_uv, "cache": cache, "context": ops.Context(table, lengths)}
    want = in_float64(tensors | {"layout": layout, "scale": 1, "softmax_scale": SOFTMAX_SCALE})
    ours = relative_error(Ours(work).decode_attention(given), want)
    hosts = relative_error(Separate(work).decode_attention(given).transpose(0, 1), want)
    print(f"\n{layout}, {requests} x {context}: ours {ours:.3%}, the host's {hosts:.3%}")
    # With 16 bits both round at the same three places, so either is ahead by chance.
    assert ours <= hosts * (1.05 if layout == CacheLayout.PLAIN else 1)


@pytest.mark.parametrize("layout", [CacheLayout.PLAIN, CacheLayout.DS_MLA])
@pytest.mark.parametrize(("heads", "context"), [(8, 2500), (16, 32768)])
def test_nor_is_sparse_attention_in_prefill(layout, heads, context):
    from mlafuse.hosts.vllm.peer import Separate

    work = workload(layout, heads=heads, context=context)
    given = Inputs(work, 1024)
    (cache, selection, starts), query = given.prompt, given.absorbed[0]
    tensors = {"cache": cache, "selection": selection, "starts": starts, "table": None}
    tensors |= {"absorbed": query[..., :512], "rotated": query[..., 512:], "layout": layout}
    tokens = range(0, 1024, 13)
    exact = test_sparse_attention.in_float64(tensors | {"softmax_scale": SOFTMAX_SCALE}, tokens)
    want = torch.stack([*exact])
    ours, hosts = (
        relative_error(steps(work).sparse_attention(given)[tokens], want)
        for steps in (Ours, Separate)
    )
    print(f"\n{layout}, {heads} heads, {context} rows: ours {ours:.3%}, the host's {hosts:.3%}")
    assert ours <= hosts * 1.05  # Both round the weights and the result, so either may be ahead.
