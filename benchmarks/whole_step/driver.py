"""What the benchmark asks of an engine, whichever the host. A driver runs in its own process."""

import random
import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from whole_step.cases import Case
from whole_step.launches import Launch
from whole_step.ranks import Rank
from whole_step.traces import Kernel, busy_ms, last_step

Prompt = list[int]

_SAMPLES = 5
_SETTLING_STEPS = 4
# Samples that lie further apart than this share of their median are taken once more.
_STEADY = 0.05
_TRACED_PREFILLS = 2


@dataclass(frozen=True)
class Job:
    """One engine: a model under a launch."""

    host: str
    model_name: str
    launch_name: str
    rank: Rank
    launch: Launch

    @property
    def name(self) -> str:
        """The engine's name in results and on the command line."""
        return f"{self.model_name}/{self.launch_name}"


class Decoded(NamedTuple):
    """When each step of the whole batch ended, in seconds, and all the tokens that it generated.

    With a draft model, a step is the drafts and their verification, however many are accepted.
    """

    step_ends: list[float]
    tokens: list[int]


def _spread(samples: list[float]) -> float:
    return (max(samples) - min(samples)) / statistics.median(samples)


class Driver(ABC):
    """Starts an engine on the config.json in `folder`, which it may also use for scratch files.

    Prompts are prefilled ahead of time and stay in the host's prefix cache, so that a measurement,
    which needs the GPU to itself, has only one token a request left to prefill.
    """

    # The categories of a profiler's events that are work on the GPU.
    trace_categories: tuple[str, ...] = ("kernel", "gpu_memcpy", "gpu_memset")
    steps_a_sample = 10

    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.rank, self.folder = job, job.rank, folder
        self._prefills = 0
        self._cached_contexts: set[int | None] = set()

    def start(self) -> dict[str, Any]:
        """Run the usual cases once, so that their kernels are compiled, and describe the engine."""
        import torch

        self.prefill([self._new_prompt()])
        for size in self.rank.batch_sizes:
            self.rehearse(Case(size))
        return {
            "host_version": version(self.job.host),
            "torch_version": str(torch.__version__),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
            "memory_gib": self.memory_at_rest(),
        }

    def rehearse(self, case: Case) -> None:
        """Run a case, untimed."""
        self._step_ends(case, steps=_SETTLING_STEPS)
        if case.long_context:
            self.memory_at_rest()  # gives back what the long prefill took

    def time_decode(self, case: Case) -> list[float]:
        """Samples of a step's wall clock in milliseconds."""
        samples = self._samples(case)
        if _spread(samples) > _STEADY:
            return min(samples, self._samples(case), key=_spread)
        return samples

    def load_profiler(self) -> None:
        """The first trace of a process takes seconds longer, and needs no quiet GPU."""
        self.trace_decode(self._prompts(Case(1)))

    def decode_kernels(self, case: Case) -> list[Kernel]:
        """The kernels of one decode step."""
        return last_step(self.trace_decode(self._prompts(case)), layers=self.rank.layers)

    def time_prefill(self) -> float:
        """The milliseconds for which one prefill keeps the GPU busy."""
        prompts = [self._new_prompt() for _ in range(_TRACED_PREFILLS)]
        return busy_ms(self.trace_prefills(prompts)) / _TRACED_PREFILLS

    def _draw(self, *, seed: str, tokens: int) -> Prompt:
        """No special tokens. Every engine draws the same, and a seed's prompts begin alike."""
        return random.Random(seed).choices(range(2, self.rank.vocabulary), k=tokens)

    def _new_prompt(self) -> Prompt:
        self._prefills += 1
        return self._draw(seed=f"prefill {self._prefills}", tokens=self.rank.prefill_tokens)

    def _prompts(self, case: Case) -> list[Prompt]:
        """A case's prompts. The first case of each context length caches them for all."""
        kind = "long" if case.long_context else "usual"
        most = case.requests if case.long_context else max(self.rank.batch_sizes)
        context = case.long_context or self.rank.context_tokens
        cached = case.long_context in self._cached_contexts
        prompts = [
            self._draw(seed=f"{kind} {request}", tokens=context + 1)
            for request in range(case.requests if cached else most)
        ]
        if not cached:
            # These fill whole batches, so the host compiles no GEMM for an odd one.
            self.prefill([prompt[:context] for prompt in prompts])
            self._cached_contexts.add(case.long_context)
        return prompts[: case.requests]

    def _step_ends(self, case: Case, *, steps: int) -> list[float]:
        step_ends, tokens = self.decode(self._prompts(case), steps=steps)
        # Logits that are not finite give one token for ever, and routing that is far too cheap.
        if len(set(tokens)) < 2:
            raise RuntimeError("the model generates only one token, whatever the prompt")
        return step_ends

    def _samples(self, case: Case) -> list[float]:
        wanted = _SETTLING_STEPS + _SAMPLES * self.steps_a_sample + 1
        ends = self._step_ends(case, steps=wanted)[_SETTLING_STEPS:wanted]
        samples = [
            1e3 * (end - begin) / self.steps_a_sample
            for begin, end in pairwise(ends[:: self.steps_a_sample])
        ]
        if 2 * len(samples) < _SAMPLES:
            raise RuntimeError(f"the requests decoded together for only {len(ends)} steps")
        return samples

    @abstractmethod
    def prefill(self, prompts: list[Prompt]) -> None:
        """Generate one token for each prompt."""

    @abstractmethod
    def decode(self, prompts: list[Prompt], *, steps: int) -> Decoded:
        """Have the prompts decode together for about this many steps."""

    @abstractmethod
    def trace_decode(self, prompts: list[Prompt]) -> list[Kernel]:
        """A profile that ends with a few decode steps of all the prompts."""

    @abstractmethod
    def trace_prefills(self, prompts: list[Prompt]) -> list[Kernel]:
        """Profile the prompts' prefills, one after another, and nothing else."""

    @abstractmethod
    def memory_at_rest(self) -> dict[str, float]:
        """`gpu.memory_at_rest` in the process that holds the model."""
