"""Time what the plugin adds to a host's process when it is installed but not enabled.

    python benchmarks/switched_off.py vllm
    python benchmarks/switched_off.py sglang

That is its imports, its entry point and the hooks that read the switch. Each lap is a fork of a
process that has loaded the host.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from importlib.metadata import EntryPoint, entry_points
from types import SimpleNamespace

# The entry point's group, and what the host has imported when it loads plugins.
_HOSTS = {
    "vllm": ("vllm.general_plugins", ["vllm.engine.arg_utils", "vllm.v1.worker.worker_base"]),
    "sglang": ("sglang.srt.plugins", ["sglang.srt.plugins", "sglang.srt.server_args"]),
}
_LAPS = 11


def _lap(entry: EntryPoint) -> float:
    start = time.perf_counter()
    entry.load()()
    if entry.group.startswith("vllm"):
        from mlafuse.hosts.vllm import switch

        switch.announce(config := SimpleNamespace(additional_config={}))
        switch.enter_worker(config)
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    """Print milliseconds."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("host", choices=_HOSTS)
    group, modules = _HOSTS[parser.parse_args().host]
    for module in modules:
        importlib.import_module(module)
    [entry] = entry_points(group=group, name="mlafuse")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        laps = pool.map(_lap, [entry] * _LAPS, chunksize=1)
    print(f"{statistics.median(laps):.1f} ms, from {min(laps):.1f} to {max(laps):.1f}")


if __name__ == "__main__":
    main()
