"""Tells whether a shared library is whole, without loading it.

The loader maps a file as its headers describe it. Touching a page past the file's end is a bus
error, which no Python code can catch.
"""

import struct
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
# Where the tables of segments and of sections lie, then each one's size of entry and entries.
_HEADER = struct.Struct("<32xQQ6x4H2x")
_SEGMENT = struct.Struct("<8xQ16xQ16x")  # its offset and its size in the file


def require_whole(path: Path) -> None:
    """Raise OSError if the file ends before something that its headers describe."""
    size = path.stat().st_size

    def require(end: int) -> None:
        if size < end:
            raise OSError(f"{path} is truncated: it has {size:,} bytes and needs {end:,} or more")

    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if not header.startswith(_MAGIC):
            raise OSError(f"{path} is not a 64-bit ELF library")
        require(_HEADER.size)
        segments_at, sections_at, step, segments, section_bytes, sections = _HEADER.unpack(header)
        require(sections_at + sections * section_bytes)
        for index in range(segments):
            require(segments_at + index * step + _SEGMENT.size)
            file.seek(segments_at + index * step)
            require(sum(_SEGMENT.unpack(file.read(_SEGMENT.size))))
