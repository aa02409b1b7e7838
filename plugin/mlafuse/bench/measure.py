"""Times every op of every contender at every batch size."""

import importlib
import importlib.util
import traceback
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from tqdm import tqdm

from mlafuse.bench import timing
from mlafuse.bench.report import OURS
from mlafuse.fusions.steps import Ours, Steps, ops_of
from mlafuse.runtime.workload import Inputs, Workload

# Name: the package that must be installed, and the module that holds its VARIANTS.
PEERS = {
    "vLLM": ("vllm", "mlafuse.hosts.vllm.peer"),
    "SGLang": ("sglang", "mlafuse.hosts.sglang.peer"),
    "FlashInfer": ("flashinfer", "mlafuse.bench.flashinfer"),
    "torch.compile": ("triton", "mlafuse.bench.compiled"),
}
# A graph holds this many calls, or fewer where they would pass this many tokens.
_CALLS, _TOKENS = 24, 32768


def measure(work: Workload, sizes: Sequence[int]) -> dict[str, Any]:
    """`results` has a row for each op and size, and `missing` the reason for each absent peer."""
    peers = {name: _load(work, *PEERS[name]) for name in PEERS}
    present = {name: peer for name, peer in peers.items() if not isinstance(peer, str)}
    rows = []
    # Large first, so that torch.compile tunes its dynamic kernels for a large batch.
    cases = list(product(ops_of(work), sorted(set(sizes), reverse=True)))
    for op, tokens in tqdm(cases, "mlafuse bench", leave=False):
        calls = min(max(_TOKENS // tokens, 2), _CALLS)
        batches = [Inputs(work, tokens) for _ in range(1 + calls)]
        try:
            times = {OURS: _time(Ours(work), op, batches)._asdict()}
        except NotImplementedError:  # The host keeps a batch of this size.
            continue
        times |= {name: _best(variants, op, batches) for name, variants in present.items()}
        rows.append({"op": op, "tokens": tokens, "times": times})
    return {
        "copy_gb_per_s": timing.copy_bandwidth(),
        "missing": {name: peer for name, peer in peers.items() if isinstance(peer, str)},
        "results": sorted(rows, key=lambda row: (ops_of(work).index(row["op"]), row["tokens"])),
    }


def _load(work: Workload, package: str, module: str) -> list[Steps] | str:
    if not importlib.util.find_spec(package):
        return f"{package} is not installed"
    try:
        return [variant(work) for variant in importlib.import_module(module).VARIANTS]
    except Exception as error:  # Another version of a peer may fail in any way.
        return _reason(error)


def _time(steps: Steps, op: str, batches: Sequence[Inputs]) -> timing.Time:
    with torch.no_grad():
        return timing.time_calls([partial(getattr(steps, op), batch) for batch in batches])


def _best(variants: Sequence[Steps], op: str, batches: Sequence[Inputs]) -> dict[str, Any]:
    times, reason = [], "it has no such kernel"
    for steps in variants:
        try:
            times.append(_time(steps, op, batches))
        except NotImplementedError:
            continue
        except Exception as error:
            reason = _reason(error)
    return min(times)._asdict() if times else {"missing": reason}


def _reason(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].splitlines()[0][:160]
