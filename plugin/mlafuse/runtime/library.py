"""The native back end: loads the library and launches its entries."""

import ctypes
import functools
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mlafuse.hardware import CPU, Gpu, by_architecture
from mlafuse.runtime import elf
from mlafuse.runtime.layout import Int64, layout_of, split
from mlafuse.runtime.op import Op, Ready, Target
from mlafuse.settings import Backend

_TOOLKIT, _COMPILER = ("hip", "hipcc") if torch.version.hip else ("cuda", "nvcc")
PATH = Path(__file__).with_name(f"libmlafuse_{_TOOLKIT}.so")


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The architecture behind a torch device."""
    if device.type != "cuda":
        return CPU
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return by_architecture(properties.gcnArchName.partition(":")[0])
    return by_architecture(f"sm{properties.major}{properties.minor}")


def architecture_of(device: torch.device, *, emulated: str) -> str:
    """The device's architecture. A build for the CPU stands for the `emulated` one."""
    return gpu_of(device).architecture if device.type == "cuda" else emulated


def multiprocessors(device: torch.device) -> int:
    """The device's SMs. A build for the CPU gets a few, which divide no amount of work."""
    if device.type != "cuda":
        return 7
    return torch.cuda.get_device_properties(device).multi_processor_count


class Stream(NamedTuple):
    """The struct that precedes an entry's own."""

    handle: Int64
    device: int
    from_sm90: bool


class Library:
    """One build of csrc. Loading raises OSError, or AttributeError if it is not ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        elf.require_whole(path)
        self._dll = ctypes.CDLL(str(path))
        self._dll.mlafuse_architectures.restype = ctypes.c_char_p
        self.architectures = frozenset(self._dll.mlafuse_architectures().decode().split(":"))
        self.has_mma = bool(self._dll.mlafuse_has_mma())

    def prepare(self, op: Op, call: Any, device: torch.device) -> Ready:
        """The op's kernels, to be queued on torch's current stream for `device`."""
        launch = op.launch(call, Target(Backend.NATIVE, has_mma=self.has_mma))
        function, index = getattr(self._dll, f"mlafuse_{op.entry}"), device.index
        function.restype = ctypes.c_char_p
        on_gpu = device.type == "cuda"  # Only a build for the CPU is given other tensors.
        stream = Stream(0, device=index or 0, from_sm90=(gpu_of(device).capability or 0) >= 90)
        header, layout = layout_of(Stream).format, layout_of(launch.params)
        values, tensors = split(launch.params)
        template = array("Q", header.pack(*stream) + layout.format.pack(*values))
        pointers = [(header.size + layout.fields[field].offset) // 8 for field in tensors]
        size = header.size + layout.format.size

        def start(addresses: Iterable[int]) -> None:
            if on_gpu and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return start(addresses)
            words = template[:]
            words[0] = torch._C._cuda_getCurrentRawStream(index) if on_gpu else 0
            for word, address in zip(pointers, addresses, strict=False):
                words[word] = address
            if error := function(words.tobytes(), size):
                message = f"{op.entry} failed in {self.path.name}: {error.decode()}"
                raise RuntimeError(f"mlafuse: {message}")

        return Ready(launch, start)


@functools.cache
def installed() -> Library | str:
    """The library for torch's kind of GPU, or why there is none."""
    if not PATH.exists():
        return f"mlafuse was installed without {_COMPILER}, so it has no native kernels"
    try:
        return Library(PATH)
    except (OSError, AttributeError) as error:
        return f"the native library did not load: {error}"


def load_failure() -> str | None:
    """Why a library that is there cannot be used. To have none is no fault."""
    found = installed()
    return found if isinstance(found, str) and PATH.exists() else None
