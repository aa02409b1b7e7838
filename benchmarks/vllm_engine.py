"""Measure mlafuse against stock vLLM, inside real engines that run on one GPU in one go.

    python benchmarks/vllm_engine.py deepseek results.json.xz
    python benchmarks/report.py results.json.xz

All engines start side by side. They are then measured in turn, the step times over several rounds.
"""

import argparse
import contextlib
import json
import lzma
import sys
import tempfile
from pathlib import Path
from typing import Any

import workloads
from engines import VARIANTS, Engine, variant_arguments
from models import SHAPES, write_config
from report import render

_LAYERS = 12
_ROUNDS = 5
_DEFAULTS = {
    "deepseek": (["block", "token", "bf16"], list(VARIANTS)),
    "llama": (["block", "token", "static"], ["stock", "opt-in", "mlafuse"]),
}


def _start(folder: Path, logs: Path, shape: str, weights: str, variant: str) -> Engine:
    arguments = variant_arguments(weights, variant)
    graphs = {
        "decode_cudagraph_capture_request_sizes": [1, 64],
        "prefill_cudagraph_capture_token_sizes": [64],
    }
    if not arguments.get("enforce_eager"):
        arguments = arguments | {
            "compilation_config": arguments.get("compilation_config", {}) | graphs
        }
    return Engine(
        write_config(folder / weights / variant, shape, weights, _LAYERS),
        logs / f"{shape}-{weights}-{variant}.log",
        load_format="dummy",
        kv_cache_dtype="fp8" if shape == "deepseek" else "auto",
        kv_cache_memory_bytes=1 << 28,
        max_model_len=8192,
        max_num_seqs=64,
        max_num_batched_tokens=4096,
        enable_prefix_caching=False,
        **arguments,
    )


def measure(
    shape: str, weights: list[str], variants: list[str], logs: Path | None
) -> dict[str, Any]:
    """Raw results, by weights and then by variant."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines = {}
        for key in ((each, variant) for each in weights for variant in variants):
            engines[key] = stack.enter_context(
                contextlib.closing(_start(folder, logs or folder, shape, *key))
            )
            engines[key].submit(workloads.step_times)
            engines[key].submit(workloads.memory)
        results = {}
        for key, engine in list(engines.items()):
            try:
                engine.result()
                results[key] = engine.result() | {"steps": []}
            except RuntimeError as error:
                print(f"{key} did not start: {error}", file=sys.stderr)
                del engines[key]
        for _ in range(_ROUNDS):
            for key, engine in engines.items():
                results[key]["steps"].append(engine.call(workloads.step_times))
        # Last, because a profiler that has once run slows every launch.
        graphed = {key: engine for key, engine in engines.items() if not key[1].endswith("eager")}
        for engine in graphed.values():
            engine.submit(workloads.load_profiler)
        for engine in graphed.values():
            engine.result()
        for key, engine in graphed.items():
            results[key]["traces"] = engine.call(workloads.kernel_traces)
    return {
        each: {key[1]: run for key, run in results.items() if key[0] == each} for each in weights
    }


def main() -> None:
    """Measure, save and print."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("results", type=Path, help="receives the raw figures, as compressed JSON")
    parser.add_argument("--weights", nargs="+", choices=["block", "token", "static", "bf16"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--logs", type=Path, help="an existing folder for the engines' logs")
    given = parser.parse_args()
    weights = given.weights or _DEFAULTS[given.shape][0]
    variants = given.variants or _DEFAULTS[given.shape][1]
    runs = measure(given.shape, weights, variants, given.logs)
    results = {"shape": given.shape, "runs": runs}
    given.results.write_bytes(lzma.compress(json.dumps(results).encode(), preset=1))
    print(render(results))
    if any(len(each) < len(variants) for each in runs.values()):
        sys.exit("Some engines did not start, so these figures are incomplete.")


if __name__ == "__main__":
    main()
