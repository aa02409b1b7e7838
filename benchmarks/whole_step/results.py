"""A run's raw figures, and their files.

NAME.json holds the timings. NAME.kernels.json.xz holds one decode step's kernels for each engine,
and NAME.logs.tar.xz the engines' logs and plans.
"""

import json
import lzma
import tarfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from whole_step.traces import Kernel


@dataclass
class Row:
    """One engine. `errors` says, by stage, why a figure is missing."""

    model: str
    launch: str
    title: str
    plugin: bool
    ready_s: float | None = None
    checks_s: float | None = None  # the plugin's start-up checks, as it logs them
    decode_ms: dict[str, list[float]] = field(default_factory=dict)  # by the number of requests
    prefill_busy_ms: float | None = None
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
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)  # by the row's name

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


def save_kernels(run: Run, file: Path) -> None:
    """Write each kernel as [name, start in µs, duration in µs, stream], beside `file`."""
    data = lzma.compress(json.dumps(run.kernels).encode(), preset=1)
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
        for name, step in json.loads(lzma.decompress(kernels.read_bytes())).items():
            run.kernels[name] = [Kernel(*kernel) for kernel in step]
    return run
