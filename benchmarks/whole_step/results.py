"""A run's raw figures, and their files.

NAME.json holds the timings. NAME.kernels.json.xz holds the kernels of a step of each traced case,
and NAME.logs.tar.xz the engines' logs and plans.
"""

import json
import lzma
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from whole_step.cases import Prefill, prefills
from whole_step.traces import Kernel

_TICKS_A_US = 100


@dataclass
class Row:
    """One engine. `errors` says, by stage, why a figure is missing."""

    model: str
    launch: str
    title: str
    plugin: bool
    ready_s: float | None = None
    checks_s: float | None = None  # the plugin's start-up checks, as it logs them
    # Each of these has samples by a case's key.
    decode_ms: dict[str, list[float]] = field(default_factory=dict)
    prefill_busy_ms: dict[str, list[float]] = field(default_factory=dict)
    prefill_wall_ms: dict[str, list[float]] = field(default_factory=dict)
    memory_gib: dict[str, float] = field(default_factory=dict)  # see `gpu.memory_at_rest`
    fused_layers: dict[str, int] = field(default_factory=dict)
    plugin_log: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.model}/{self.launch}"


@dataclass
class Workload:
    """A model's rank and cases, as they were when it was timed."""

    title: str
    layers: int
    sparse: bool
    world_size: int
    context_tokens: int
    batch_sizes: list[int]
    prefill_tokens: int
    long_contexts: list[int] = field(default_factory=list)
    draft_tokens: int = 0
    short_prefill_tokens: int = 0
    prefix_tokens: int = 0
    windowed: bool = False

    @property
    def prefills(self) -> list[Prefill]:
        """None is timed with a draft model."""
        every = prefills(
            tokens=self.prefill_tokens,
            short_tokens=self.short_prefill_tokens,
            prefix_tokens=self.prefix_tokens,
        )
        return [] if self.draft_tokens else every


@dataclass
class Run:
    """The engines of one host that were timed on one GPU in one go."""

    host: str
    date: str
    models: dict[str, Workload]
    rows: list[Row]
    host_version: str = ""
    torch_version: str = ""
    gpu: str = ""
    # By the row's name and the case's key.
    kernels: dict[str, dict[str, list[Kernel]]] = field(default_factory=dict)

    def rows_of(self, model: str) -> list[Row]:
        """A model's engines, the stock ones first."""
        return sorted((row for row in self.rows if row.model == model), key=lambda row: row.plugin)


def _replace(file: Path, data: bytes) -> None:
    """A run that is killed leaves the last complete version."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(data)
    partial.replace(file)


def save_timings(run: Run, file: Path) -> None:
    """Write everything but the kernels."""
    data = {name: value for name, value in vars(run).items() if name != "kernels"}
    _replace(file, (json.dumps(data, indent=1, default=asdict) + "\n").encode())


def _packed(step: Sequence[Kernel]) -> dict[str, list[Any]]:
    """Columns of small integers, which compress well. A gap runs from one start to the next."""
    names = {name: at for at, name in enumerate(dict.fromkeys(kernel.name for kernel in step))}
    starts = [round(kernel.start_us * _TICKS_A_US) for kernel in step]
    return {
        "names": list(names),
        "kernels": [names[kernel.name] for kernel in step],
        "gaps": [start - before for before, start in pairwise([0, *starts])],
        "durations": [round(kernel.duration_us * _TICKS_A_US) for kernel in step],
        "streams": [kernel.stream for kernel in step],
    }


def _unpacked(step: dict[str, list[Any]]) -> list[Kernel]:
    columns = step["kernels"], accumulate(step["gaps"]), step["durations"], step["streams"]
    return [
        Kernel(step["names"][name], start / _TICKS_A_US, duration / _TICKS_A_US, stream)
        for name, start, duration, stream in zip(*columns, strict=True)
    ]


def save_kernels(run: Run, file: Path, *, quickly: bool = False) -> None:
    """Write whole steps beside `file`, so that a new rule for their parts needs no new run."""
    steps = {
        name: {key: _packed(step) for key, step in cases.items()}
        for name, cases in run.kernels.items()
    }
    text = json.dumps(steps, separators=(",", ":"))
    data = lzma.compress(text.encode(), preset=0 if quickly else lzma.PRESET_DEFAULT)
    _replace(file.with_suffix(".kernels.json.xz"), data)


def save_logs(logs: Mapping[str, Path], file: Path) -> None:
    """Archive those of the named files that exist, beside `file`."""
    with tarfile.open(file.with_suffix(".logs.tar.xz"), "w:xz", preset=0) as archive:
        for name, log in logs.items():
            if log.exists():
                archive.add(log, arcname=name)


def load(file: Path) -> Run:
    """Read a run, with its kernels if they are there."""
    data = json.loads(file.read_text())
    data["models"] = {name: Workload(**model) for name, model in data["models"].items()}
    data["rows"] = [Row(**row) for row in data["rows"]]
    run = Run(**data)
    if (kernels := file.with_suffix(".kernels.json.xz")).exists():
        for name, cases in json.loads(lzma.decompress(kernels.read_bytes())).items():
            run.kernels[name] = {key: _unpacked(step) for key, step in cases.items()}
    return run
