"""What the benchmark runs in each SGLang engine."""

import gzip
import json
import time
from pathlib import Path
from typing import Any

import torch

from models import VOCABULARY

# Name: requests, prompt tokens.
CASES = {
    "decode 1": (1, 1024),
    "decode 8": (8, 1024),
    "decode 16": (16, 1024),
    "decode 64": (64, 1024),
    "decode 1, long": (1, 4096),  # so that a sparse model's indexer selects
    "prefill 4096": (4, 4096),
    # With MTP, four tokens a request.
    "verify 4": (1, 1024),
    "verify 32": (8, 1024),
    "verify 256": (64, 1024),
}
_DECODE_STEPS = 48  # more than the prompts take, so that a decode layer is the commonest
_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def _generate(engine: Any, case: str, new_tokens: int) -> float:
    prompts = torch.randint(VOCABULARY, CASES[case]).tolist()
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    began = time.perf_counter()
    engine.generate(input_ids=prompts, sampling_params=sampling)
    return 1e6 * (time.perf_counter() - began)


def step_times(engine: Any, cases: tuple[str, ...]) -> dict[str, float]:
    """Microseconds of wall clock for a whole step of each case, or with MTP for a token."""
    times = {}
    for case in cases:
        requests, prefill = CASES[case][0], _generate(engine, case, 1)
        if case.startswith("prefill"):
            times[case] = prefill / requests
        else:
            steps = 2 * _DECODE_STEPS
            times[case] = (_generate(engine, case, 1 + steps) - prefill) / steps
    return times


def start_profile(engine: Any, folder: Path) -> None:
    """Record the GPU's kernels from now on."""
    engine.start_profile(output_dir=str(folder), activities=["GPU"], with_stack=False)


def run_case(engine: Any, case: str) -> None:
    """Run one case."""
    tokens = {"prefill": 1, "decode": _DECODE_STEPS, "verify": 2 * _DECODE_STEPS}
    _generate(engine, case, tokens[case.split()[0]])


def stop_profile(engine: Any, folder: Path) -> list[tuple[str, float, float]]:
    """Every recorded kernel's name, start and end in microseconds."""
    engine.stop_profile()
    file = max(folder.glob("*.trace.json.gz"), key=lambda each: each.stat().st_mtime)
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    events = [each for each in events if each.get("cat") in _ON_THE_GPU]
    origin = min(each["ts"] for each in events)
    starts = sorted((each["ts"] - origin, each["dur"], each["name"][:160]) for each in events)
    return [(name, round(start, 2), round(start + length, 2)) for start, length, name in starts]
