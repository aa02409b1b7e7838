"""What an engine is asked to do, in the order in which it must happen."""

from enum import IntEnum, auto
from typing import NamedTuple

from whole_step.cases import Case
from whole_step.ranks import Rank

_MOST_TRACED_REQUESTS = 16


class Stage(IntEnum):
    """Every wall clock comes before the profiler, which slows all launches once it has run."""

    START = auto()
    DECODE = auto()
    LONG_PROMPT = auto()
    LONG_DECODE = auto()
    PROFILER = auto()
    KERNELS = auto()
    PREFILL = auto()

    @property
    def title(self) -> str:
        """Its name among a row's errors."""
        return self.name.lower().replace("_", " ")

    @property
    def prepares(self) -> bool:
        """Whether it measures nothing and takes long, so that engines do it side by side."""
        return self in (Stage.START, Stage.LONG_PROMPT)


# The driver's method, and the seconds that are kept for it before the deadline.
_WORK = {
    Stage.START: ("start", 0.0),
    Stage.DECODE: ("time_decode", 1.5),
    Stage.LONG_PROMPT: ("rehearse", 3.0),
    Stage.LONG_DECODE: ("time_decode", 1.0),
    Stage.PROFILER: ("load_profiler", 0.6),
    Stage.KERNELS: ("decode_kernels", 1.7),
    Stage.PREFILL: ("time_prefill", 2.0),
}


class Task(NamedTuple):
    """One call of a driver."""

    stage: Stage
    case: Case | None = None

    @property
    def title(self) -> str:
        """Its name among a row's errors."""
        return f"{self.stage.title} {self.case.key}" if self.case else self.stage.title

    @property
    def method(self) -> str:
        return _WORK[self.stage][0]

    @property
    def allowance_s(self) -> float:
        return _WORK[self.stage][1]


def tasks_of(rank: Rank) -> list[Task]:
    """With a draft model, only decode steps are timed."""
    usual = [Case(size) for size in rank.batch_sizes]
    long = [Case(requests=1, long_context=tokens) for tokens in rank.long_contexts]
    tasks = [Task(Stage.START), *(Task(Stage.DECODE, case) for case in usual)]
    tasks += [
        Task(stage, case) for stage in (Stage.LONG_PROMPT, Stage.LONG_DECODE) for case in long
    ]
    if not rank.draft_tokens:
        traced = [case for case in usual if case.requests <= _MOST_TRACED_REQUESTS]
        tasks += [Task(Stage.PROFILER), *(Task(Stage.KERNELS, case) for case in traced)]
        tasks.append(Task(Stage.PREFILL))
    return tasks
