"""What the benchmark asks of an engine, whichever the host. A driver runs in its own process."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from whole_step.launches import Launch
from whole_step.ranks import Rank
from whole_step.traces import Kernel, busy_ms, last_step

# Leaves room for the tokens that a request generates after the longest prompt.
SPARE_TOKENS = 1024
_TRACED_PREFILLS = 3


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


class Driver(ABC):
    """Starts an engine on the config.json in `folder`, which it may also use for scratch files."""

    # The categories of a profiler's events that are work on the GPU.
    trace_categories: tuple[str, ...] = ("kernel", "gpu_memcpy", "gpu_memset")

    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.rank, self.folder = job, job.rank, folder
        self._random = random.Random(0)

    def prompt(self, tokens: int) -> list[int]:
        """New random token ids, none of them special. Every engine draws the same sequence."""
        return [self._random.randrange(2, self.rank.vocabulary) for _ in range(tokens)]

    def start(self) -> dict[str, str]:
        """Run every case once, so that its kernels are compiled, and describe the machine."""
        import torch

        # Logits that are not finite give one token for ever, and routing that is far too cheap.
        if len(set(self.warm_up())) < 2:
            raise RuntimeError("the model generates only one token, whatever the prompt")
        return {
            "host_version": version(self.job.host),
            "torch_version": str(torch.__version__),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        }

    def load_profiler(self) -> None:
        """The first trace of a process takes seconds longer, and needs no quiet GPU."""
        self.trace_decode()

    def time_prefill(self) -> float:
        """The milliseconds for which one prefill keeps the GPU busy."""
        return busy_ms(self.trace_prefills(_TRACED_PREFILLS)) / _TRACED_PREFILLS

    def decode_kernels(self) -> list[Kernel]:
        """The kernels of one decode step of one request."""
        return last_step(self.trace_decode(), layers=self.rank.layers)

    @abstractmethod
    def warm_up(self) -> list[int]:
        """Run every case, untimed, and return the tokens that the largest batch generated."""

    @abstractmethod
    def time_decode(self) -> dict[int, list[float]]:
        """For each batch size, samples of a step's wall clock in milliseconds."""

    @abstractmethod
    def trace_decode(self) -> list[Kernel]:
        """Profile a few decode steps of one request."""

    @abstractmethod
    def trace_prefills(self, count: int) -> list[Kernel]:
        """Profile `count` prefills of new prompts, and nothing else."""
