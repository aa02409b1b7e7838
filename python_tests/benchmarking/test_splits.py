"""benchmarks/splits.py, with the kernels on the CPU and no timer."""

import runpy
from unittest.mock import patch

import pytest
import torch

from devices import ROOT
from mlafuse.bench import timing
from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.runtime import backends
from mlafuse.runtime.workload import Workload


@pytest.mark.slow
def test_every_split_that_it_tries_gives_the_references_result(emulated):
    cpu, shape = torch.device("cpu"), MlaShape(1, 128, 512, 128, 64, 128)
    layer = 128, shape, Quant.FP8_GROUP128, CacheLayout.FP8, None, torch.float8_e4m3fn, cpu
    rows = runpy.run_path(ROOT / "benchmarks/splits.py")["rows"]

    def once(calls):
        return timing.Time(median=calls[0]().numel(), spread=0)

    with patch.object(timing, "time_calls", once), patch.object(backends, "_choose") as choose:
        choose.return_value = emulated
        with patch.dict(backends._chosen, clear=True):
            found = list(rows(Workload(*layer, context=130), requests=2))
    assert len({split for split, _, _ in found}) == len(found) == 28
    assert all(0 < error < 0.005 and sizes == [256] * 2 for _, error, sizes in found)
