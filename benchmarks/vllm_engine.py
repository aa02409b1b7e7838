"""Measure mlafuse against stock vLLM, inside real engines that run on one GPU in one go.

    python benchmarks/vllm_engine.py results.json.xz
    python benchmarks/report.py results.json.xz

All engines start side by side. They are then measured in turn, the step times over several rounds.
"""

import argparse
import contextlib
import json
import lzma
import re
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import workloads
from engines import LAZY, VARIANTS, Engine, variant_arguments
from models import MTP, write_config
from vllm_report import render

Key = tuple[str, str, str]  # shape, weights, variant
_LAYERS = 8
_ROUNDS = 5
# Name: shape, heads on this GPU, and whether it speculates.
_LAUNCHES = {
    "deepseek-128-heads": ("deepseek", 128, False),
    "kimi-64-heads": ("deepseek", 64, False),
    "glm-64-heads": ("glm", 64, False),
    "verify": ("deepseek", 16, True),
}
_ENGINES = [
    *product(["deepseek"], ["block", "token", "bf16"], VARIANTS),
    *product(["sparse"], ["block"], ["stock", "mlafuse", "stock-eager", "mlafuse-eager"]),
    *product(_LAUNCHES, ["block"], ["stock", "mlafuse"]),
    *product(["llama"], ["block", "token", "static"], ["stock", "opt-in", "mlafuse"]),
]


def _start(folder: Path, logs: Path, name: str, weights: str, variant: str) -> Engine:
    arguments, changes = LAZY | variant_arguments(weights, variant), {}
    shape, heads, speculates = _LAUNCHES.get(name, (name, None, False))
    if heads:
        changes = MTP | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), heads)
    if speculates:
        arguments["speculative_config"] = workloads.SPECULATION
    graphs = {
        "decode_cudagraph_capture_request_sizes": [1, 8, 16, 64],
        "prefill_cudagraph_capture_token_sizes": [64],
    }
    if not arguments.get("enforce_eager"):
        arguments = arguments | {
            "compilation_config": arguments.get("compilation_config", {}) | graphs
        }
    return Engine(
        write_config(folder / name / weights / variant, shape, weights, _LAYERS, **changes),
        logs / f"{name}-{weights}-{variant}.log",
        load_format="dummy",
        kv_cache_dtype="auto" if shape == "llama" else "fp8",
        kv_cache_memory_bytes=192 << 20,
        max_model_len=4608,
        max_num_seqs=64,
        max_num_batched_tokens=4096,
        enable_prefix_caching=False,
        **arguments,
    )


def measure(keys: list[Key], logs: Path | None) -> dict[Key, Any]:
    """Raw results for each shape, weights and variant whose engine starts."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines: dict[Key, Engine] = {}
        for key in keys:
            engine = stack.enter_context(contextlib.closing(_start(folder, logs or folder, *key)))
            engine.submit(workloads.step_times)
            engine.submit(workloads.memory)
            engines[key] = engine
        results = {}
        for key, engine in list(engines.items()):
            try:
                engine.result()
                results[key] = engine.result() | {"steps": []}
            except RuntimeError as error:
                print(f"{key} did not start: {error}", file=sys.stderr)
                del engines[key]
        for done in range(_ROUNDS):
            print(f"Round {done + 1} of {_ROUNDS}", file=sys.stderr)
            for key, engine in engines.items():
                results[key]["steps"].append(engine.call(workloads.step_times))
        # Last, because a profiler that has once run slows every launch.
        graphed = {key: engine for key, engine in engines.items() if not key[2].endswith("eager")}
        for engine in graphed.values():
            engine.submit(workloads.load_profiler)
        for engine in graphed.values():
            engine.result()
        for key, engine in graphed.items():
            results[key]["traces"] = engine.call(workloads.kernel_traces)
    return results


def main() -> None:
    """Measure, save and print."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="receives the raw figures, as compressed JSON")
    parser.add_argument("--only", default="", help="a regex for names such as llama/token/stock")
    parser.add_argument("--logs", type=Path, help="an existing folder for the engines' logs")
    given = parser.parse_args()
    keys = [key for key in _ENGINES if re.search(given.only, "/".join(key))]
    runs = measure(keys, given.logs)
    results: dict[str, dict[str, Any]] = {}
    for (shape, weights, variant), run in runs.items():
        results.setdefault(f"{shape}/{weights}", {})[variant] = run
    given.results.write_bytes(lzma.compress(json.dumps(results).encode(), preset=1))
    print(render(results))
    if len(runs) < len(keys):
        sys.exit("Some engines did not start, so these figures are incomplete.")


if __name__ == "__main__":
    main()
