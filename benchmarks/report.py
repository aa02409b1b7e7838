"""Rewrite the manual's and the verdict's figures from benchmarks/results/, or print some."""

import argparse
from pathlib import Path

from whole_step import gains, pages, results, tables

_ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    """Write or print."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="*", type=Path, help="print these files of measure.py, and write nothing"
    )
    parser.add_argument(
        "--kernels", action="store_true", help="print a layer's kernels, and write nothing"
    )
    given = parser.parse_args()
    try:
        runs = [results.load(file) for file in given.results]
        if given.kernels:
            print("\n".join(map(tables.kernels, runs or pages.recorded_runs(_ROOT))))
        elif runs:
            print(tables.details(runs))
        else:
            record = {_ROOT / gains.FILE: gains.render(pages.recorded_runs(_ROOT))}
            for file, text in (pages.render(_ROOT) | record).items():
                file.write_text(text)
                print(f"wrote {file.relative_to(_ROOT)}")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
