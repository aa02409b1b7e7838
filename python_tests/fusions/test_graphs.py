"""The ops under torch.compile and in CUDA graphs."""

import pytest
import torch

from mlafuse import ops
from tensors import assert_same_bytes


def prologue(x, residual, weight, positions, table, cache, w_uk):
    values, scales, normed = ops.norm_quant(
        x, weight, 1e-6, "fp8-group128:tma", residual, keep_normed=True
    )
    query, latent, rope = normed[:, :192].unflatten(1, (2, 96)).clone(), x[:, :128], x[:, 128:160]
    absorbed = x.new_empty(x.shape[0], 2, 160)
    ops.rope_store(
        query,
        latent,
        rope,
        weight[:128],
        1e-6,
        positions=positions,
        cos_sin=table,
        cache=cache,
        slots=positions,
        layout="fp8",
        scale=0.5,
        w_uk=w_uk,
        decode_query=absorbed,
    )
    ops.store_kv(cache, positions + 16, latent, rope, "fp8", 0.5)
    return values, scales, absorbed, ops.concat_k(query, rope)


def inputs(device, tokens, seed):
    torch.manual_seed(seed)
    x, residual, weight, table, w_uk = (
        torch.randn(size, device=device).bfloat16()
        for size in [(tokens, 256), (tokens, 256), (256,), (16, 32), (2, 64, 128)]
    )
    cache = torch.zeros(8, 4, 160, device=device, dtype=torch.float8_e4m3fn)
    return x, residual, weight, torch.randperm(16, device=device)[:tokens], table, cache, w_uk


def assert_as_eager(outputs, given, device, tokens, seed):
    fresh = inputs(device, tokens, seed)
    for got, want in zip((*outputs, *given), (*prologue(*fresh), *fresh), strict=True):
        assert got.stride() == want.stride()
        assert_same_bytes(got, want)


def test_one_compiled_graph_serves_every_batch_size(device):
    torch.compiler.reset()
    compiled = torch.compile(prologue, fullgraph=True, dynamic=True)
    # Torch traces once more where the padded scales happen to be dense.
    for tokens in (5, 7, 11, 8, 12):
        given = inputs(device, tokens, tokens)
        with torch.compiler.set_stance("default" if tokens in (5, 8) else "fail_on_recompile"):
            assert_as_eager(compiled(*given), given, device, tokens, tokens)


def test_swizzled_scales_grow_with_the_batch():
    def quantise(x, weight, scale):
        values, scales = ops.norm_quant(x, weight, 1e-6, "nvfp4:swizzled", scale=scale)
        return values, scales.view(-1)

    torch.compiler.reset()
    compiled = torch.compile(quantise, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 128, 131):
        given = torch.randn(tokens, 96).bfloat16(), torch.randn(96).bfloat16(), torch.tensor(7.0)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            for pair in zip(compiled(*given), quantise(*given), strict=True):
                assert_same_bytes(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("native", [True, False])
def test_cuda_graph_replays_on_new_values(by_reference, native, request):
    if not native:
        context = by_reference()
        context.start()
        request.addfinalizer(context.stop)
    given, graph = inputs("cuda", 5, 0), torch.cuda.CUDAGraph()
    prologue(*given)
    with torch.cuda.graph(graph):
        outputs = prologue(*given)
    for old, new in zip(given, inputs("cuda", 5, 1), strict=True):
        old.copy_(new)
    graph.replay()
    assert_as_eager(outputs, given, "cuda", 5, 1)
