"""List the seams in which the installed host differs from every recorded release, or record it.

Exits 1 if one differs. Record a release only after reading what changed in each of them, from a
plain install, and again for every recorded release whenever a host's `seams.py` changes.
"""

import argparse
import importlib
import json
import sys

from mlafuse.fusions import Fusion
from mlafuse.hosts.seams import Host


def report(host: Host) -> bool:
    """Print the seams that differ, and return whether there are any."""
    differences = list(host.differences(host.seams))
    for seam, release, symbols in differences:
        scope = f" ({seam.scope})" if seam.scope else ""
        fusions = ", ".join(fusion for fusion in Fusion if fusion in seam.fusions)
        print(f"{fusions}{scope}, against {release}:")
        print(*(f"    {symbol}" for symbol in symbols), sep="\n")
    print(f"{host.package} {host.version}: {len(differences)} of {len(host.seams)} seams differ")
    return bool(differences)


def record(host: Host) -> None:
    """Write the installed release's fingerprints, and name the symbols that it lacks."""
    installed = host.installed([seam for seam in host.seams if host.version not in seam.not_in])
    releases = host.recorded() | {host.version: installed}
    host.record.write_text(json.dumps(releases, indent=1) + "\n")
    for symbol in (symbol for symbol, value in installed.items() if value is None):
        print(f"absent: {symbol}")
    print(f"{host.package} {host.version}: recorded {len(installed)} symbols in {host.record}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", choices=("vllm", "sglang"))
    parser.add_argument("--record", action="store_true", help="accept the installed release")
    arguments = parser.parse_args()
    host = importlib.import_module(f"mlafuse.hosts.{arguments.host}.seams").HOST
    if arguments.record:
        record(host)
    else:
        sys.exit(report(host))


if __name__ == "__main__":
    main()
