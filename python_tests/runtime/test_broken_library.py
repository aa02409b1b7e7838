"""A native library that is cut short, or is none at all."""

import subprocess
import sys

import pytest

from mlafuse.runtime import elf
from mlafuse.runtime.library import Library

# Each runs in a process of its own, in case of a bus error.
PRELUDE = """
import sys, torch
from pathlib import Path
from mlafuse.runtime import backends, library
library.PATH = Path(sys.argv[1])
"""
CHECK = """
from mlafuse_entrypoints.cli import main
torch.cuda.is_available = lambda: False
sys.exit(main(["check"]))
"""
ON_A_GPU = """
from mlafuse.hardware import GPUS
library.gpu_of, backends.load = lambda _: GPUS["sm90"], lambda backend, _: backend
print(backends.for_op("norm_quant", torch.device("cuda", 0)))
"""


@pytest.fixture(scope="module")
def whole(emulated):
    return emulated.path.read_bytes()


def run_with(content, script, folder):
    (folder / "library.so").write_bytes(content)
    command = [sys.executable, "-c", PRELUDE + script, folder / "library.so"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("sections", [True, False])
def test_a_cut_anywhere_is_found(whole, tmp_path, sections):
    """A stripped library may have no table of sections, which otherwise comes last."""
    path = tmp_path / "library.so"
    content = whole if sections else whole[:40] + bytes(8) + whole[48:60] + bytes(4) + whole[64:]
    path.write_bytes(content)
    assert Library(path).architectures
    for size in 6, 63, 64, 100, 4096, len(whole) // 2, *([len(whole) - 1] if sections else []):
        cut = tmp_path / f"{size}.so"
        cut.write_bytes(content[:size])
        with pytest.raises(OSError, match=f"is truncated: it has {size:,} bytes"):
            elf.require_whole(cut)


def test_the_ops_move_on_to_triton_with_a_warning(whole, tmp_path):
    done = run_with(whole[: len(whole) // 2], ON_A_GPU, tmp_path)
    assert (done.returncode, done.stdout) == (0, "triton\n"), done.stderr
    assert "moves on from its native kernels" in done.stderr and "is truncated" in done.stderr


@pytest.mark.parametrize("cause", ["is truncated", "is not a 64-bit ELF library"])
def test_check_fails_even_without_a_gpu(whole, tmp_path, cause):
    content = whole[: len(whole) // 2] if "truncated" in cause else b"garbage"
    done = run_with(content, CHECK, tmp_path)
    verdict = done.stdout.splitlines()[-1]
    assert done.returncode == 1, done.stderr
    assert verdict.startswith("FAILED") and cause in verdict
