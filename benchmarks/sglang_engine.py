"""Measure mlafuse against stock SGLang, inside real engines that run on one GPU in one go.

    python benchmarks/sglang_engine.py results.json.xz
    python benchmarks/report.py results.json.xz

All engines start side by side. They are then measured in turn, the step times over several rounds.
"""

import argparse
import contextlib
import json
import lzma
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import models
import sglang_workloads as workloads
from sglang_engines import MTP, PLUGIN, SglangEngine
from sglang_report import BF16_CACHE, render

_DECODE = ("decode 1", "decode 8", "decode 16", "decode 64")
_EVERY_ENGINE: dict[str, Any] = {"load_format": "dummy", "max_total_tokens": 1 << 17}
_EVERY_ENGINE["cuda_graph_bs_decode"] = [1, 8, 16, 64]
_FP8 = {"kv_cache_dtype": "fp8_e4m3"}
# Name: environment, engine arguments.
_VARIANTS: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "stock": ({}, {}),
    "mlafuse": (PLUGIN, {}),
    "large pool": (PLUGIN, {"max_total_tokens": 1 << 20}),
    BF16_CACHE: ({}, {"attention_backend": "fa3", "kv_cache_dtype": "auto"}),
}


@dataclass(frozen=True)
class _Setup:
    arguments: dict[str, Any]
    cases: tuple[str, ...] = (*_DECODE, "prefill 4096")
    variants: tuple[str, ...] = ()  # beside stock and mlafuse
    shape: str = "deepseek"
    changes: dict[str, Any] = field(default_factory=dict)
    layers: int = 4


def _heads(count: int) -> _Setup:
    return _Setup({}, changes={"num_attention_heads": count, "num_key_value_heads": count})


def _verifying(arguments: dict[str, Any]) -> _Setup:
    """The target's layers are dense, and enough to be commoner in a trace than the draft's."""
    changes = models.MOE | models.MTP | {"first_k_dense_replace": 8}
    cases = ("verify 4", "verify 32", "verify 256")
    return _Setup(arguments | MTP, cases, changes=changes, layers=8)


# Without arguments, SGLang takes FA3 and a BF16 cache, so there is no cast of the pool to save.
_SETUPS = {
    "fa3": _Setup(_FP8 | {"attention_backend": "fa3"}, variants=("large pool",)),
    "flashinfer": _Setup(_FP8 | {"attention_backend": "flashinfer"}, variants=("large pool",)),
    "flashmla": _Setup(
        _FP8 | {"attention_backend": "flashmla"}, variants=("large pool", BF16_CACHE)
    ),
    "dsa": _Setup(_FP8, (*_DECODE, "decode 1, long", "prefill 4096"), shape="sparse"),
    "128-heads": _heads(128),
    "64-heads": _heads(64),
    "mtp": _verifying({}),
    "mtp-flashmla": _verifying(_FP8 | {"attention_backend": "flashmla"}),
}


def _start(folder: Path, logs: Path, name: str, variant: str) -> SglangEngine:
    setup, (environment, arguments) = _SETUPS[name], _VARIANTS[variant]
    changes = setup.changes | {"moe_layer_freq": 1}
    return SglangEngine(
        models.write_config(folder / name / variant, setup.shape, "block", setup.layers, **changes),
        logs / f"{name}-{variant.replace(' ', '-')}.log",
        environment,
        **_EVERY_ENGINE | setup.arguments | arguments,
    )


def _traces(engines: dict[tuple[str, str], SglangEngine], case: str, folder: Path) -> list[Any]:
    """One engine runs at a time. They start and stop their profilers side by side."""
    for key, engine in engines.items():
        engine.submit(workloads.start_profile, folder.joinpath(*key, case))
    for engine in engines.values():
        engine.result()
    for engine in engines.values():
        engine.call(workloads.run_case, case)
    for key, engine in engines.items():
        engine.submit(workloads.stop_profile, folder.joinpath(*key, case))
    return [engine.result() for engine in engines.values()]


def measure(names: list[str], rounds: int, logs: Path | None) -> dict[str, Any]:
    """Raw results, by set-up and then by variant."""
    keys = [(name, it) for name in names for it in ("stock", "mlafuse", *_SETUPS[name].variants)]
    results: dict[str, Any] = {name: {} for name in names}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines = {
            key: stack.enter_context(contextlib.closing(_start(folder, logs or folder, *key)))
            for key in keys
        }
        for (name, _), engine in engines.items():
            engine.submit(workloads.step_times, _SETUPS[name].cases)  # compiles what is missing
        for (name, variant), engine in list(engines.items()):
            try:
                engine.result()
                results[name][variant] = {"steps": [], "traces": {}}
            except RuntimeError as error:  # the report says that it is missing
                print(error)
                del engines[name, variant]
        for _ in range(rounds):
            for (name, variant), engine in engines.items():
                times = engine.call(workloads.step_times, _SETUPS[name].cases)
                results[name][variant]["steps"].append(times)
        # Last, because a profiler that has once run slows every launch.
        for case in workloads.CASES:
            running = {key: it for key, it in engines.items() if case in _SETUPS[key[0]].cases}
            for (name, variant), trace in zip(running, _traces(running, case, folder), strict=True):
                results[name][variant]["traces"][case] = trace
    return results


def main() -> None:
    """Measure, save and print."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="receives the raw figures, as compressed JSON")
    parser.add_argument("--setups", "--backends", nargs="+", choices=_SETUPS, default=[*_SETUPS])
    parser.add_argument("--rounds", type=int, default=5, help="how often to time whole steps")
    parser.add_argument("--logs", type=Path, help="an existing folder for the engines' logs")
    given = parser.parse_args()
    results = {"runs": measure(given.setups, given.rounds, given.logs)}
    machine = (
        f"{torch.cuda.get_device_name()}, SGLang {version('sglang')}, torch {version('torch')}"
    )
    saved = results | {"machine": machine}
    given.results.write_bytes(lzma.compress(json.dumps(saved).encode(), preset=1))
    print(render(saved))


if __name__ == "__main__":
    main()
