"""The layers' caches keep their layouts in little memory, and no two hold a row in one place."""

import torch

from whole_step import caches

LAYERS, PAGES, PAGE = 78, 2000, 4


def test_layers_overlap_at_distant_whole_pages():
    rows = torch.empty(PAGES * PAGE, 1, 8, dtype=torch.bfloat16, device="meta")
    keys = torch.empty(PAGES * PAGE, 3, dtype=torch.uint8, device="meta")
    made = caches.overlapping([rows, keys] * LAYERS, device="cpu", page_length=PAGE)
    for model, layers in (rows, made[::2]), (keys, made[1::2]):
        layouts = {(cache.shape, cache.stride(), cache.dtype) for cache in layers}
        assert layouts == {(model.shape, model.stride(), model.dtype)}
        assert len({cache.untyped_storage().data_ptr() for cache in layers}) == 1
        assert layers[0].untyped_storage().nbytes() == 5 * model.nbytes
        starts = torch.tensor([cache.storage_offset() for cache in layers]) / model[:PAGE].numel()
        assert torch.equal(starts, starts.round())
        assert starts.diff().abs().min() > PAGES
        assert starts.sort().values.diff().min() > PAGES / LAYERS
