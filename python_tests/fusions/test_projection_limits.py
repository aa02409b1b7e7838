"""Which layers the fused projections are for."""

from dataclasses import replace

import pytest

from mlafuse.formats import MlaShape, Quant, projections

SHARD = MlaShape(16, 1536, 512, 128, 64, 128)
DEEPSEEK = {
    "architecture": "sm90",
    "dtype": "bfloat16",
    "hidden": 7168,
    "shape": SHARD,
    "quants": (Quant.FP8_GROUP128, Quant.FP8_GROUP128),
}


@pytest.mark.parametrize("ranks", [1, 4, 8, 16])
@pytest.mark.parametrize(
    ("hidden", "shape"),
    [
        (7168, replace(SHARD, num_heads=128)),
        (7168, replace(SHARD, num_heads=64)),
        (6144, MlaShape(64, 2048, 512, 192, 64, 256)),
    ],
)
def test_deepseek_kimi_and_glm_are_taken(hidden, shape, ranks):
    shard = replace(shape, num_heads=shape.num_heads // ranks)
    for quant in projections.QUANTS:
        assert projections.refusal("sm90", "bfloat16", hidden, shard, (quant, quant)) is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architecture": "sm100"}, "not sm100"),
        ({"architecture": "sm89"}, "not sm89"),
        ({"dtype": "float16"}, "got float16"),
        ({"quants": (Quant.NONE, Quant.FP8_STATIC)}, "not fp8-static"),
        ({"hidden": 6144}, "got (6144, 1536, 512, 128, 64)"),
        ({"shape": replace(SHARD, q_lora_rank=None)}, "got (7168, 0, 512, 128, 64)"),
        ({"shape": replace(SHARD, qk_rope_head_dim=0)}, "got (7168, 1536, 512, 128, 0)"),
        ({"shape": replace(SHARD, num_heads=2)}, "4 to 128 heads a rank, not 2"),
    ],
)
def test_anything_else_has_its_reason(change, reason):
    assert reason in projections.refusal(**DEEPSEEK | change)
