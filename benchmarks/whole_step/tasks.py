"""What an engine is asked to do, in the order in which it must happen."""

from collections.abc import Collection, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from whole_step.cases import Case, Prefill
from whole_step.ranks import Rank

_MOST_TRACED_REQUESTS = 16


class Stage(IntEnum):
    """Every wall clock comes before the profiler, which slows all launches once it has run."""

    START = auto()
    REHEARSAL = auto()
    MEMORY = auto()
    DECODE = auto()
    PREFILL = auto()
    PREFIX = auto()
    CACHED_PREFILL = auto()
    LONG_PROMPT = auto()
    LONG_DECODE = auto()
    PROFILER = auto()
    BUSY_TIME = auto()
    KERNELS = auto()

    @property
    def title(self) -> str:
        """Its name among a row's errors."""
        return self.name.lower().replace("_", " ")

    @property
    def prepares(self) -> bool:
        """Whether it times nothing and takes long, so that engines do it side by side."""
        return self in (Stage.START, Stage.MEMORY, *_REHEARSALS.values())

    @property
    def prefills_far(self) -> bool:
        """Whether it prefills a long context, which takes gigabytes of scratch memory."""
        return self in (Stage.PREFIX, Stage.LONG_PROMPT)

    @property
    def dispensable(self) -> bool:
        """Whether it is given up to keep time for the stages that are not."""
        return self in (Stage.LONG_PROMPT, Stage.LONG_DECODE, Stage.KERNELS)


# No case is timed before it has run once. It would compile kernels, and might wait for the lock of
# an engine that was stopped while it compiled the same.
_REHEARSALS = {
    Stage.DECODE: Stage.REHEARSAL,
    Stage.PREFILL: Stage.REHEARSAL,
    Stage.CACHED_PREFILL: Stage.PREFIX,
    Stage.LONG_DECODE: Stage.LONG_PROMPT,
    Stage.KERNELS: Stage.REHEARSAL,
}
# The driver's method, and the seconds that are kept for it before the deadline.
_WORK = {
    Stage.START: ("describe", 0.0),
    Stage.REHEARSAL: ("rehearse", 1.2),
    Stage.MEMORY: ("memory_at_rest", 0.0),
    Stage.DECODE: ("time_decode", 1.0),
    Stage.PREFILL: ("time_prefill", 0.8),
    Stage.PREFIX: ("rehearse", 4.0),
    Stage.CACHED_PREFILL: ("time_prefill", 1.8),
    Stage.LONG_PROMPT: ("rehearse", 1.0),
    Stage.LONG_DECODE: ("time_decode", 1.0),
    Stage.PROFILER: ("load_profiler", 0.6),
    Stage.BUSY_TIME: ("busy_times", 4.5),
    Stage.KERNELS: ("decode_kernels", 1.7),
}


class Task(NamedTuple):
    """One call of a driver."""

    stage: Stage
    case: Case | Prefill | None = None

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

    @property
    def rehearsal(self) -> "Task | None":
        """The task without which this one cannot be done."""
        return Task(_REHEARSALS[self.stage], self.case) if self.stage in _REHEARSALS else None

    @property
    def measures(self) -> bool:
        """Whether it gives a time."""
        return not self.stage.prepares and self.stage != Stage.PROFILER


def with_preparations(tasks: Sequence[Task], *, timed_prefills: Sequence[Task] = ()) -> list[Task]:
    """All that an engine which has not started must do for the figures among `tasks`.

    The prefills that it timed before it broke are still to be traced.
    """
    figures = [task for task in tasks if task.measures or task.stage == Stage.MEMORY]
    cases = [*figures, *timed_prefills] if Task(Stage.BUSY_TIME) in figures else figures
    needed = [Task(Stage.START), *(task.rehearsal for task in cases if task.rehearsal)]
    if any(task.stage > Stage.PROFILER for task in figures):
        needed.append(Task(Stage.PROFILER))
    return sorted(dict.fromkeys([*needed, *figures]), key=lambda task: task.stage)


def tasks_of(rank: Rank, *, without: Collection[Stage] = ()) -> list[Task]:
    """With a draft model, only decode steps are timed."""
    usual = [Case(size) for size in rank.batch_sizes]
    tasks = [Task(Stage.MEMORY), *(Task(Stage.DECODE, case) for case in usual)]
    tasks += [Task(Stage.LONG_DECODE, Case(1, tokens)) for tokens in rank.long_contexts]
    tasks += [
        Task(Stage.CACHED_PREFILL if case.cached else Stage.PREFILL, case) for case in rank.prefills
    ]
    if not rank.draft_tokens:
        tasks.append(Task(Stage.BUSY_TIME))
        tasks += [
            Task(Stage.KERNELS, case) for case in usual if case.requests <= _MOST_TRACED_REQUESTS
        ]
    return with_preparations([task for task in tasks if task.stage not in without])
