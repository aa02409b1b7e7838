"""csrc compiled for the CPU so that a launch runs nothing, and only names its kernel.

The choice of kernel is the host code's, so it is the one that a GPU would get, at any batch size.
"""

import ctypes
import re
import subprocess

from emulation.compiling import compile_library
from mlafuse.runtime.library import Library

ENTRY = "emulation_take_launched"


def _symbols(path):
    """Each function's C++ name, by its offset. Several units may each have a copy of one."""
    listing = subprocess.check_output(["nm", "--defined-only", "--demangle", path], text=True)
    found = re.findall(r"^(\w+) [tTW] (.*)$", listing, re.MULTILINE)
    return {int(offset, 16): name for offset, name in found}


class Census(Library):
    def __init__(self):
        # Unoptimised, so that no two kernels are merged.
        path = compile_library("census", "-O0", "-DEMULATED_CENSUS")
        super().__init__(path)
        self._take = getattr(ctypes.CDLL(str(path)), ENTRY)
        self._take.restype = ctypes.c_void_p
        symbols = _symbols(path)
        entry = next(offset for offset, name in symbols.items() if name == ENTRY)
        base = ctypes.cast(self._take, ctypes.c_void_p).value - entry
        kernel = re.compile(
            r"(?:void )?mlafuse::((?:\w+::)*\w+_kernel\w*(<[^()]*(\(mlafuse[^()]*\)[^()]*)*>)?)"
            r"\([^()]*\)"
        )
        self._names = {
            base + offset: match[1].replace("mlafuse::", "")
            for offset, name in symbols.items()
            if (match := kernel.fullmatch(name))
        }
        self.kernels = frozenset(self._names.values())

    def launched(self):
        """The kernels launched since this was last asked."""
        return {self._names[address] for address in iter(self._take, None)}
