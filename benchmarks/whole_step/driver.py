"""What the benchmark asks of an engine, whichever the host. A driver runs in its own process."""

import random
import statistics
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from whole_step.cases import Case, Prefill
from whole_step.launches import Launch
from whole_step.ranks import TRACED_PREFILLS, Rank
from whole_step.traces import Kernel, before_marks, busy_ms, last_step

Prompt = list[int]

_SAMPLES = 5
_SETTLING_STEPS = 4
# Samples that lie further apart than this share of their median are taken once more.
_STEADY = 0.05
_LONG = "long"  # the seed of the one long prompt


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
        self._cached_tokens: dict[str, int] = {}  # by the seed of a prompt

    def describe(self) -> dict[str, str]:
        """What the engine runs on."""
        import torch

        return {
            "host_version": version(self.job.host),
            "torch_version": str(torch.__version__),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        }

    def rehearse(self, case: Case | Prefill) -> None:
        """Run a case untimed, so that its prompts are cached and its kernels compiled."""
        if isinstance(case, Prefill):
            self._wall_ms(case)
        else:
            self._step_ends(case, steps=_SETTLING_STEPS)
        self.release_memory()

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

    def time_prefill(self, case: Prefill) -> list[float]:
        """Samples of the milliseconds from a request to its first token."""
        samples = [self._wall_ms(case) for _ in range(case.samples)]
        self.release_memory()
        return samples

    def busy_times(self, cases: list[Prefill]) -> dict[str, list[float]]:
        """By each case's key, samples of the milliseconds for which it keeps the GPU busy.

        They share a trace, as starting and ending one takes longer than a prefill.
        """
        traced = [case for case in cases for _ in range(TRACED_PREFILLS)]
        prefills = before_marks(self.trace_prefills([self._new_prompt(case) for case in traced]))
        self.release_memory()
        if len(prefills) != len(traced):
            raise RuntimeError(f"the trace has {len(prefills)} of {len(traced)} prefills")
        samples: dict[str, list[float]] = {case.key: [] for case in cases}
        for case, kernels in zip(traced, prefills, strict=True):
            samples[case.key].append(busy_ms(kernels))
        return samples

    def _draw(self, *, seed: str, tokens: int) -> Prompt:
        """No special tokens. Every engine draws the same, and a seed's prompts begin alike."""
        return random.Random(seed).choices(range(2, self.rank.vocabulary), k=tokens)

    def _cache(self, *, seeds: list[str], tokens: int) -> None:
        """Have the first tokens of these seeds' prompts in the prefix cache."""
        if missing := [seed for seed in seeds if self._cached_tokens.get(seed, 0) < tokens]:
            # These fill whole batches, so the host compiles no GEMM for an odd one.
            self.leave_in_cache([self._draw(seed=seed, tokens=tokens) for seed in missing])
            self._cached_tokens |= dict.fromkeys(missing, tokens)

    def _new_prompt(self, case: Prefill) -> Prompt:
        """Its cached tokens are the beginning of the long contexts."""
        self._cache(seeds=[_LONG], tokens=case.cached)
        self._prefills += 1
        new = self._draw(seed=f"prefill {self._prefills}", tokens=case.tokens)
        return self._draw(seed=_LONG, tokens=case.cached) + new

    def _wall_ms(self, case: Prefill) -> float:
        prompt = self._new_prompt(case)
        began = time.perf_counter()
        cached = self.prefill([prompt])
        elapsed_s = time.perf_counter() - began
        if cached < case.cached:
            raise RuntimeError(f"the prefix cache had {cached} of {case.cached} tokens")
        return 1e3 * elapsed_s

    def _prompts(self, case: Case) -> list[Prompt]:
        """A case's prompts. The first case with the usual context caches them for all."""
        usual = [f"usual {request}" for request in range(max(self.rank.batch_sizes))]
        seeds = [_LONG] if case.long_context else usual
        context = case.long_context or self.rank.context_tokens
        self._cache(seeds=seeds, tokens=context)
        return [self._draw(seed=seed, tokens=context + 1) for seed in seeds[: case.requests]]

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

    def leave_in_cache(self, prompts: list[Prompt]) -> None:
        """Put the prompts into the host's prefix cache, for requests that continue them."""
        self.prefill(prompts)

    @abstractmethod
    def prefill(self, prompts: list[Prompt]) -> int:
        """Generate one token for each prompt. Returns how many tokens the prefix cache had."""

    @abstractmethod
    def decode(self, prompts: list[Prompt], *, steps: int) -> Decoded:
        """Have the prompts decode together for about this many steps."""

    @abstractmethod
    def trace_decode(self, prompts: list[Prompt]) -> list[Kernel]:
        """A profile that ends with a few decode steps of all the prompts."""

    @abstractmethod
    def trace_prefills(self, prompts: list[Prompt]) -> list[Kernel]:
        """Profile the prompts' prefills, one after another, with `gpu.mark` after each."""

    @abstractmethod
    def memory_at_rest(self) -> dict[str, float]:
        """`gpu.memory_at_rest` in the process that holds the model."""

    @abstractmethod
    def release_memory(self) -> None:
        """`gpu.release_memory` in that process."""
