"""Measure mlafuse against stock SGLang, inside real engines that run on one GPU in one go.

    python benchmarks/sglang_engine.py results.json.xz
    python benchmarks/sglang_report.py results.json.xz

All engines start side by side. They are then measured in turn, the step times over several rounds.
"""

import argparse
import contextlib
import json
import lzma
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import sglang_workloads as workloads
from models import write_config
from sglang_engines import PLUGIN, SglangEngine
from sglang_report import BF16_CACHE, render

_LAYERS = 4
_ROUNDS = 5
_BACKENDS = ("fa3", "flashinfer", "flashmla", "dsa")
# Name: environment, pool in tokens.
_VARIANTS = {"stock": ({}, 1 << 17), "mlafuse": (PLUGIN, 1 << 17), "large pool": (PLUGIN, 1 << 20)}


def _start(folder: Path, logs: Path, backend: str, variant: str) -> SglangEngine:
    environment, pool = _VARIANTS.get(variant, _VARIANTS["stock"])
    shape = "sparse" if backend == "dsa" else "deepseek"
    return SglangEngine(
        write_config(folder / backend / variant, shape, "block", _LAYERS, moe_layer_freq=1),
        logs / f"{backend}-{variant.replace(' ', '-')}.log",
        environment,
        load_format="dummy",
        attention_backend=backend,
        kv_cache_dtype="auto" if variant == BF16_CACHE else "fp8_e4m3",
        max_total_tokens=pool,
    )


def measure(backends: list[str], logs: Path | None) -> dict[str, Any]:
    """Raw results, by back end and then by variant."""
    keys = [(backend, variant) for backend in backends for variant in _VARIANTS]
    keys = [key for key in keys if key != ("dsa", "large pool")]  # it has no cast to remove
    keys += [("fa3", BF16_CACHE)] * ("flashmla" in backends)
    results: dict[str, Any] = {backend: {} for backend, _ in keys}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines = {
            key: stack.enter_context(contextlib.closing(_start(folder, logs or folder, *key)))
            for key in keys
        }
        for engine in engines.values():
            engine.submit(workloads.step_times)  # compiles what is still missing
        for (backend, variant), engine in list(engines.items()):
            try:
                engine.result()
                results[backend][variant] = {"steps": [], "traces": {}}
            except RuntimeError as error:  # the report says that it is missing
                print(error)
                del engines[backend, variant]
        for _ in range(_ROUNDS):
            for (backend, variant), engine in engines.items():
                results[backend][variant]["steps"].append(engine.call(workloads.step_times))
        # Last, because a profiler that has once run slows every launch.
        for case in workloads.CASES:
            for key, engine in engines.items():
                engine.submit(workloads.start_profile, folder.joinpath(*key, case))
            for engine in engines.values():
                engine.result()
            for engine in engines.values():
                engine.call(workloads.run_case, case)
            for key, engine in engines.items():
                engine.submit(workloads.stop_profile, folder.joinpath(*key, case))
            for (backend, variant), engine in engines.items():
                results[backend][variant]["traces"][case] = engine.result()
    return results


def main() -> None:
    """Measure, save and print."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="receives the raw figures, as compressed JSON")
    parser.add_argument("--backends", nargs="+", choices=_BACKENDS, default=list(_BACKENDS))
    parser.add_argument("--logs", type=Path, help="an existing folder for the engines' logs")
    given = parser.parse_args()
    results = {"runs": measure(given.backends, given.logs)}
    machine = (
        f"{torch.cuda.get_device_name()}, SGLang {version('sglang')}, torch {version('torch')}"
    )
    saved = results | {"machine": machine}
    given.results.write_bytes(lzma.compress(json.dumps(saved).encode(), preset=1))
    print(render(saved))


if __name__ == "__main__":
    main()
