"""setup.py's builds of csrc, for GPUs that are not here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mlafuse.runtime import library
from toolkits import require

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Each with its wave width and its instruction for FP8.
AMD = {
    "gfx90a": (64, None),
    "gfx942": (64, "v_cvt_pk_fp8_f32"),
    "gfx950": (64, "v_cvt_pk_fp8_f32"),
    "gfx1201": (32, "v_cvt_pk_fp8_f32"),
}
NVIDIA = {"sm80", "sm89", "sm90", "sm100", "sm103", "sm120"}
CUDA_12_4 = "sm_75 sm_80 sm_86 sm_89 sm_90"
CUDA_13 = f"{CUDA_12_4} sm_100 sm_103 sm_110 sm_120 sm_121"
CUOBJDUMP = "backends/nvidia/bin/cuobjdump"
NO_TOOLKIT = {"CUDA_HOME": os.devnull, "ROCM_PATH": os.devnull}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, **environment):
    """The libraries that setup.py makes in `folder`."""
    places = f"--build-lib={folder}", f"--build-temp={folder}"
    run(sys.executable, "setup.py", "build_ext", *places, cwd=ROOT, env=os.environ | environment)
    return sorted(folder.rglob("*.so"))


@pytest.fixture(scope="module")
def rocm():
    """A real ROCm, or what scripts/install-rocm makes."""
    homes = os.environ.get("ROCM_PATH"), ROOT / ".venv-rocm", "/opt/rocm"
    found = (Path(home) for home in homes if home and Path(home, "bin/hipcc").exists())
    return require("ROCm", lambda: next(found, None))


@pytest.fixture(scope="module")
def hip_library(rocm, tmp_path_factory):
    options = NO_TOOLKIT | {"ROCM_PATH": str(rocm), "PYTORCH_ROCM_ARCH": ";".join(AMD)}
    (built,) = build(tmp_path_factory.mktemp("hip"), **options)
    run(rocm / "llvm/bin/llvm-objdump", "--offloading", built.name, cwd=built.parent)
    return built


def test_the_hip_library_links_and_names_what_it_holds(rocm, hip_library):
    assert hip_library.name == "libmlafuse_hip.so"
    names = re.search(rb"gfx\w+(:gfx\w+)+", hip_library.read_bytes())[0]
    assert set(names.decode().split(":")) == set(AMD)
    symbols = run(rocm / "llvm/bin/llvm-readelf", "--dyn-syms", hip_library)
    assert "hipLaunchKernel@hip" in symbols
    assert not re.search(r"UND .*mlafuse", symbols)


@pytest.mark.parametrize("architecture", AMD)
def test_hip_kernels_use_no_scratch_and_move_16_bytes(rocm, hip_library, architecture):
    codes = sorted(hip_library.parent.glob(f"*amdhsa*{architecture}"))  # one for each unit
    notes = run(rocm / "llvm/bin/llvm-readelf", "--notes", *codes)
    listing = run(rocm / "llvm/bin/llvm-objdump", "-d", *codes)
    kernels = re.findall(r"\.name: +(\w+_kernel\w*)", notes)
    wave, conversion = AMD[architecture]
    portable = "norm_quant rope_store indexer concat_k gather_kv silu_quant moe_sum"
    for op in portable.split():
        assert any(op in name for name in kernels)
    fields = dict.fromkeys(
        ("private_segment_fixed_size", "sgpr_spill_count", "vgpr_spill_count"), 0
    )
    for field, wanted in (fields | {"wavefront_size": wave}).items():
        values = map(int, re.findall(rf"\.{field}: +(\d+)", notes))
        wrong = [name for name, value in zip(kernels, values, strict=True) if value != wanted]
        assert not wrong, field
    for name in kernels:
        body = listing.partition(f"<{name}>:")[2].partition("\n\n")[0]
        assert re.search(r"(load|store)_(dwordx4|b128)", body), name
    assert set(re.findall(r"v_cvt_pk_fp8_f32", listing)) == ({conversion} - {None})


def test_the_installed_cuda_library_holds_what_it_names():
    require("The CUDA library", lambda: "cuda" in library.PATH.name and library.PATH.exists())
    tool = Path(require("Triton", lambda: __import__("triton")).__path__[0], CUOBJDUMP)
    held = {
        f"sm{number}" for number in re.findall(r"\.sm_(\d+)a?\.", run(tool, "-lelf", library.PATH))
    }
    assert held >= library.installed().architectures
    if os.environ.get("CI"):
        assert library.installed().architectures >= NVIDIA


def test_no_hopper_kernel_has_more_than_64_kib_of_code(tmp_path):
    """Code past that is fetched only when it is reached, and then waits behind the weights."""
    require("The CUDA library", lambda: "cuda" in library.PATH.name and library.PATH.exists())
    require("A build for sm90", lambda: "sm90" in library.installed().architectures)
    tool = Path(require("Triton", lambda: __import__("triton")).__path__[0], CUOBJDUMP)
    subprocess.run([tool, "-xelf", "sm_90", library.PATH], cwd=tmp_path, check=True)
    symbols = run("readelf", "--symbols", "--wide", *tmp_path.iterdir())
    sizes = {name: int(size, 0) for size, name in re.findall(r"(\w+) FUNC .* (\S+)", symbols)}
    assert any("gate_up_kernel" in name for name in sizes)
    assert [name for name, size in sizes.items() if size > 64 << 10] == []


def test_without_a_toolkit_nothing_is_built(tmp_path):
    assert build(tmp_path, **NO_TOOLKIT) == []


def stand_in(folder, compiler, prelude):
    """A compiler that runs `prelude`, then writes its arguments in place of a library."""
    (folder / "bin").mkdir()
    (folder / "bin" / compiler).write_text(f'#!/bin/bash\n{prelude}\necho "$@" > "${{@: -1}}"\n')
    (folder / "bin" / compiler).chmod(0o755)
    return NO_TOOLKIT | {"CUDA_HOME" if compiler == "nvcc" else "ROCM_PATH": str(folder)}


@pytest.mark.parametrize(
    ("known", "asked", "named"),
    [
        (CUDA_13, "9.0", "sm90"),
        (CUDA_13, "7.5 8.0;8.9 9.0a;10.0f 10.3;12.0+PTX", "sm80:sm89:sm90:sm100:sm103:sm120"),
        (CUDA_13, "Hopper;8.0", "sm80:sm90"),
        (CUDA_12_4, "9.0;10.0;12.0", "sm90"),
        (CUDA_12_4, "", "sm80:sm86:sm89:sm90"),
    ],
)
def test_nvcc_builds_what_it_knows_of_the_architecture_list(tmp_path, known, asked, named):
    options = stand_in(tmp_path, "nvcc", f"[[ $1 == --list-gpu-code ]] && echo {known} && exit")
    command = build(tmp_path, **options, TORCH_CUDA_ARCH_LIST=asked)[0].read_text()
    assert f"-DMLAFUSE_ARCHITECTURES={named} " in command
    assert re.findall(r"code=sm_(\d+)", command) == re.findall(r"\d+", named)


OLD_HIPCC = (
    """[[ $* =~ gfx(950|1201) ]] && echo "invalid target ID '$BASH_REMATCH'" >&2 && exit 1"""
)


@pytest.mark.parametrize(
    ("asked", "named"), [("", "gfx90a:gfx942:gfx1100"), ("gfx942;gfx950", "gfx942")]
)
def test_an_old_hipcc_builds_what_it_knows(tmp_path, asked, named):
    options = stand_in(tmp_path, "hipcc", OLD_HIPCC)
    command = build(tmp_path, **options, PYTORCH_ROCM_ARCH=asked)[0].read_text()
    assert f"-DMLAFUSE_ARCHITECTURES={named} " in command
    assert re.findall(r"--offload-arch=(\w+)", command) == named.split(":")


def test_a_compiler_that_knows_nothing_that_is_asked_for_is_an_error(tmp_path):
    with pytest.raises(AssertionError, match=r"builds for none of gfx950\s+gfx950: invalid target"):
        build(tmp_path, **stand_in(tmp_path, "hipcc", OLD_HIPCC), PYTORCH_ROCM_ARCH="gfx950")


@pytest.mark.parametrize("release", ["12.4", "12.6"])
def test_an_older_nvcc_builds_every_entry(tmp_path, release):
    variable = f"CUDA_{release.replace('.', '_')}_HOME"
    if not (home := os.environ.get(variable)):
        pytest.skip(f"{variable} names no toolkit")
    assert f"release {release}," in run(Path(home, "bin/nvcc"), "--version")
    (built,) = build(tmp_path, **NO_TOOLKIT | {"CUDA_HOME": home}, TORCH_CUDA_ARCH_LIST="9.0;10.0")
    assert library.Library(built).architectures == {"sm90"}
    assert "mlafuse_decode_prologue" in run("nm", "--dynamic", built)
