"""Print the results that vllm_engine.py or sglang_engine.py saved."""

import argparse
import json
import lzma
from pathlib import Path

import sglang_report
import vllm_report
from timeline import typical_layer


def main() -> None:
    """Print Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--kernels", action="store_true", help="also list each layer's kernels")
    given = parser.parse_args()
    results = json.loads(lzma.decompress(given.results.read_bytes()))
    print((sglang_report if "runs" in results else vllm_report).render(results))
    for setup, runs in results.get("runs", results).items() if given.kernels else ():
        for variant, run in runs.items():
            for case, trace in run.get("traces", {}).items():
                print(f"\n{setup}, {variant}, {case}: wait, length, kernel")
                for kernel in typical_layer(trace):
                    print(f"{kernel.wait:7.1f}{kernel.length:8.1f}  {kernel.name[:90]}")


if __name__ == "__main__":
    main()
