"""SGLang's real pools with our writer, beside the same pools with their own."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from mlafuse.formats import CacheLayout, MlaShape
from mlafuse.hardware import GPUS
from mlafuse.prove.edits import Edits
from tensors import assert_same_bytes

pytestmark = pytest.mark.sglang

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SHAPE = MlaShape(16, 1536, 512, 128, 64, 128)
LAYER = SimpleNamespace(layer_id=0, k_scale=torch.tensor(0.5), v_scale=torch.tensor(2.0))
SENTINEL = 0xA5
KINDS = {
    "16-bit": {"dtype": torch.bfloat16},
    "fp8": {"dtype": FP8},
    "fp8_ds_mla": {"dtype": FP8, "use_dsa": True, "override_kv_cache_dim": 656},
}


@pytest.fixture(scope="module")
def host():
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    where = "cuda" if torch.cuda.is_available() else "cpu"
    publish(ServerArgs(model_path="dummy", device=where), role="scheduler", ranks=SpawnRanks(0))


@pytest.fixture
def pools(host, device):
    """Makes a stock pool and a fused one, filled with a sentinel."""
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

    from mlafuse.hosts.sglang.blocks import pool as hooks

    def make(kind, gpu="sm90", size=64, **changes):
        fixed = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "layer_num": 1, "page_size": 1}
        fixed |= {"device": str(device), "enable_memory_saver": False}
        pair = [MLATokenToKVPool(size, **fixed, **KINDS[kind] | changes) for _ in "ab"]
        for pool in pair:
            raw(pool).fill_(SENTINEL)
        layout = hooks.describe_cache(pair[1], SHAPE, torch.bfloat16, GPUS[gpu]).layout
        assert layout == kind
        hooks.fuse_store(pair[1], layout, Edits())
        return pair

    return make


def raw(pool):
    return pool.kv_buffer[0].view(torch.uint8)[:, 0]


def written(pool):
    return (raw(pool) != SENTINEL).any(1).nonzero().flatten().tolist()


def write(pool, slots, rows, door="set_mla_kv_buffer"):
    device = pool.kv_buffer[0].device
    rows, slots = rows.to(device, torch.bfloat16)[:, None], torch.as_tensor(slots, device=device)
    parts = (rows, rows[..., :512]) if door == "set_kv_buffer" else rows.split([512, 64], -1)
    getattr(pool, door)(LAYER, slots, *parts)


def need_the_host_kernel(device, kind):
    if device.type == "cpu" and (torch.cuda.is_available() or kind == "fp8_ds_mla"):
        pytest.skip("SGLang's writer for this needs a GPU")


DOORS = pytest.mark.parametrize("door", ["set_mla_kv_buffer", "set_kv_buffer"])
UNSCALED = pytest.mark.parametrize("kind", ["16-bit", "fp8"])


@DOORS
@UNSCALED
def test_unscaled_rows_equal_the_hosts(pools, device, kind, door):
    need_the_host_kernel(device, kind)
    pair, rows = pools(kind), torch.randn(5, 576) * 40
    for pool in pair:
        write(pool, [9, 1, 64, 33, 2], rows, door)
    assert_same_bytes(raw(pair[1]), raw(pair[0]))


@pytest.mark.parametrize("ue8m0", [False, True])
def test_scaled_rows_equal_the_hosts(pools, device, ue8m0):
    need_the_host_kernel(device, "fp8_ds_mla")
    pair = pools("fp8_ds_mla", size=4096)
    rows = torch.randn(4096, 576) * torch.logspace(-4, 4, 4096)[:, None]
    for pool in pair:
        pool.kv_scale_ue8m0 = ue8m0
        write(pool, torch.arange(1, 4097), rows)
    assert_same_bytes(raw(pair[1]), raw(pair[0]))


@pytest.mark.parametrize(
    ("kind", "door"),
    [*((kind, "set_mla_kv_buffer") for kind in KINDS), ("fp8", "set_kv_buffer")],
)
def test_slot_0_and_slots_outside_the_pool_stay_unchanged(pools, kind, door):
    _, pool = pools(kind)
    rows = torch.ones(4, 576)
    rows[0] = torch.nan
    write(pool, [0, 5, -1, 65], rows, door)
    assert written(pool) == [5]


@DOORS
@UNSCALED
def test_the_pool_never_scales(pools, kind, door):
    _, pool = pools(kind)
    write(pool, [3], torch.ones(1, 576), door)
    assert (pool.get_key_buffer(0)[3].float() == 1).all()


@DOORS
def test_values_out_of_range_saturate(pools, door):
    _, pool = pools("fp8")
    write(pool, [3], torch.tensor([[500, -torch.inf]]).repeat(1, 288), door)
    assert pool.get_key_buffer(0)[3, 0].float().tolist() == [448, -448] * 288


@pytest.mark.parametrize(("gpu", "dtype", "one"), [("gfx942", FNUZ, 0x40), ("gfx950", FP8, 0x38)])
def test_a_sparse_pool_without_scales_holds_the_gpus_own_fp8(pools, gpu, dtype, one):
    _, pool = pools("fp8", gpu, dtype=dtype, use_dsa=True)
    assert not pool.dsa_kv_cache_store_fp8
    with patch.object(type(pool), "_write_mla_kv_buffer", side_effect=AssertionError):
        write(pool, [3], torch.ones(1, 576))
    assert (raw(pool)[3] == one).all()


@pytest.mark.parametrize(("ue8m0", "scale", "value"), [(True, 2**-7, 384), (False, 3 / 448, 448)])
def test_a_tile_of_3_and_tiles_of_zeros(pools, ue8m0, scale, value):
    _, pool = pools("fp8_ds_mla")
    pool.kv_scale_ue8m0, rows = ue8m0, torch.zeros(1, 576)
    rows[0, 5] = 3
    write(pool, [1], rows)
    row = raw(pool)[1].cpu()
    assert row[:512].view(FP8).float().tolist() == [0] * 5 + [value] + [0] * 506
    scales = row[512:528].view(torch.float32)
    # SGLang multiplies by 1 / 448, which may differ from dividing in the last bit.
    assert float(scales[0]) == pytest.approx(scale, rel=0 if ue8m0 else 2**-23, abs=0)
    assert scales.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rank", "rows"), [(0, [1, 64]), (1, [0, 1]), (3, [10])])
def test_a_context_parallel_rank_writes_only_its_own_slots(pools, device, kind, rank, rows):
    from sglang.srt.runtime_context import get_parallel

    (stock, pool), values = pools(kind), torch.randn(7, 576)
    slots = [0, 1, 4, 5, 6, 43, 256]
    with get_parallel().override(attn_dcp_size=4, attn_dcp_rank=rank, dcp_enabled=True):
        write(pool, slots, values)
        assert written(pool) == rows
        need_the_host_kernel(device, kind)
        write(stock, slots, values)
    assert_same_bytes(raw(pool), raw(stock))


def test_rows_that_are_fp8_already_go_to_the_host(pools, device):
    need_the_host_kernel(device, "fp8")
    _, pool = pools("fp8")
    rows = torch.randn(2, 1, 576, device=device).to(FP8)
    pool.set_mla_kv_buffer(LAYER, torch.tensor([4, 2], device=device), *rows.split([512, 64], -1))
    assert_same_bytes(raw(pool)[[4, 2]], rows[:, 0].view(torch.uint8))


def test_layouts_that_we_do_not_write_stay_with_the_host(host):
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool, MLATokenToKVPoolFP4

    from mlafuse.hosts.sglang.blocks.pool import describe_cache

    for kind, dtype, gpu, name in (
        (MLATokenToKVPool, torch.float8_e5m2, "sm90", "float8_e5m2"),
        (MLATokenToKVPool, FP8, "gfx942", "float8_e4m3fn"),
        (MLATokenToKVPool, torch.float16, "sm90", "float16"),
        (MLATokenToKVPoolFP4, torch.float4_e2m1fn_x2, "sm100", "MLATokenToKVPoolFP4"),
    ):
        pool = kind(8, 1, dtype, 512, 64, 1, "cpu", False)
        layout = describe_cache(pool, SHAPE, torch.bfloat16, GPUS[gpu]).layout
        assert layout == name
        assert not isinstance(layout, CacheLayout)
