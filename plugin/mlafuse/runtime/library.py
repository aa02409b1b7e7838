"""Loads the native library and launches its entries."""

import ctypes
import functools
import struct
from pathlib import Path

import torch

from mlafuse.hardware import CPU, Gpu, by_architecture
from mlafuse.runtime import elf, replay

_QUEUE = struct.Struct("Pii")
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


class Library:
    """One build of csrc. Loading raises OSError, or AttributeError if it is not ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        elf.require_whole(path)
        self._dll = ctypes.CDLL(str(path))
        self._dll.mlafuse_architectures.restype = ctypes.c_char_p
        self.architectures = frozenset(self._dll.mlafuse_architectures().decode().split(":"))
        self.has_mma = bool(self._dll.mlafuse_has_mma())

    def launch(self, entry: str, device: torch.device, params: bytes) -> None:
        """Queue a kernel on torch's current stream for `device`."""
        function, index = getattr(self._dll, f"mlafuse_{entry}"), device.index
        function.restype = ctypes.c_char_p
        # Only a build for the CPU is given other tensors.
        on_gpu = device.type == "cuda"
        from_sm90 = (gpu_of(device).capability or 0) >= 90

        def repeat(params: bytes) -> None:
            if on_gpu and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return repeat(params)
            stream = torch._C._cuda_getCurrentRawStream(index) if on_gpu else 0
            message = _QUEUE.pack(stream, index or 0, from_sm90) + params
            if error := function(message, len(message)):
                raise RuntimeError(f"mlafuse: {entry} failed in {self.path.name}: {error.decode()}")

        repeat(params)
        replay.launched(repeat, params)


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
