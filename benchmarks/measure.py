"""Time whole steps of full-depth models in one host, with and without mlafuse, on one GPU."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from whole_step import tables
from whole_step.driver import Job
from whole_step.launches import HOSTS
from whole_step.ranks import RANKS
from whole_step.schedule import Limits, Schedule
from whole_step.tasks import Stage

_DISPENSABLE = {"long-decode": Stage.LONG_DECODE, "kernels": Stage.KERNELS}


def choose_jobs(host: str, *, models: Sequence[str], launches: Sequence[str]) -> list[Job]:
    """The engines, launch by launch. "MODEL/LAUNCH" asks for a launch of one model alone."""
    known, jobs = HOSTS[host].launches, {}
    for entry in launches or known:
        model, _, name = entry.rpartition("/")
        if name not in known:
            raise ValueError(f"{host} has no launch {name!r}; it has {', '.join(known)}")
        if model and model not in models:
            raise ValueError(f"{entry} is not for one of the models {', '.join(models)}")
        for chosen in [model] if model else models:
            rank, launch = RANKS[chosen], known[name]
            if rank.only_in not in (None, host):
                if model:
                    raise ValueError(f"{model} is timed only in {rank.only_in}")
            elif model or launch.suits(rank):
                job = Job(host=host, model_name=chosen, launch_name=name, rank=rank, launch=launch)
                jobs[job.name] = job
    if not jobs:
        raise ValueError("none of these launches is for these models")
    return list(jobs.values())


def _parser() -> argparse.ArgumentParser:
    launches = "; ".join(f"{name}: {', '.join(host.launches)}" for name, host in HOSTS.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", choices=HOSTS)
    parser.add_argument(
        "--out", type=Path, required=True, help="a .json file; kernels and logs go beside it"
    )
    parser.add_argument("--models", nargs="+", choices=RANKS, default=list(RANKS))
    parser.add_argument(
        "--launches",
        nargs="+",
        default=[],
        metavar="[MODEL/]LAUNCH",
        help=f"in the order in which they start; by default all ({launches})",
    )
    parser.add_argument(
        "--without",
        nargs="+",
        choices=_DISPENSABLE,
        default=[],
        help="leave out decode at long contexts, or the traces that give a layer's parts",
    )
    parser.add_argument(
        "--at-once", type=int, default=Limits.at_once, help="how many engines share the GPU"
    )
    parser.add_argument(
        "--deadline", type=float, default=Limits.deadline_s, help="seconds for the whole run"
    )
    parser.add_argument(
        "--start-within",
        type=float,
        default=Limits.start_s,
        help="seconds after which an engine's start is given up",
    )
    parser.add_argument(
        "--hang-after",
        type=float,
        default=Limits.answer_s,
        help="seconds after which an engine's measurement is given up",
    )
    parser.add_argument(
        "--wait-for",
        type=Path,
        metavar="FILE",
        help="start the engines at once, but measure nothing until this file exists",
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep each engine's compiled graphs and log here, for later runs of the same code",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Measure, save and print. The status is 1 if any figure is missing."""
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.out.suffix != ".json":
        parser.error(f"--out must end in .json, got {given.out}")
    if given.at_once < 1:
        parser.error(f"--at-once must be at least 1, got {given.at_once}")
    try:
        jobs = choose_jobs(given.host, models=given.models, launches=given.launches)
    except ValueError as error:
        parser.error(str(error))
    limits = Limits(
        at_once=given.at_once,
        deadline_s=given.deadline,
        start_s=given.start_within,
        answer_s=given.hang_after,
        wait_for=given.wait_for,
        without=frozenset(_DISPENSABLE[name] for name in given.without),
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        scratch = (given.keep or Path(temporary)).resolve()
        run = Schedule(
            host=HOSTS[given.host], jobs=jobs, limits=limits, out=given.out, scratch=scratch
        ).run()
    print(f"\n{tables.details([run])}")
    return int(any(row.errors for row in run.rows))


if __name__ == "__main__":
    # An exit, unlike the signal's default action, kills the engines and saves their logs.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
