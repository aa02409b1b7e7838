"""Builds csrc into one C library for each toolkit found. With none, the package is pure Python."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent
# Setuptools takes only relative paths.
UNITS = sorted(unit.relative_to(ROOT).as_posix() for unit in ROOT.glob("csrc/*/*.cu"))
COMMON = ["-O3", "-std=c++17", "-shared"]
# No fused multiply-add unless the source asks for one: results must not depend on the compiler.
NVCC = ["--fmad=false", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
NVCC += ["--no-device-link"]  # Nothing needs it, and its threads can lose a file to each other.
HIPCC = ["-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-x", "hip"]
# The names that torch also takes in TORCH_CUDA_ARCH_LIST.
GENERATIONS = {
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 10.3 12.0 12.1",
}


def known_architectures(prefix: str) -> list[str]:
    """The GPU table's architectures of one vendor."""
    sys.path.insert(0, str(ROOT / "plugin"))
    from mlafuse.hardware import GPUS

    return [name for name in GPUS if name.startswith(prefix)]


def find(compiler: str, home: str, default_home: str) -> str | None:
    """A compiler: under the toolkit that the variable `home` names, else on PATH or as usual."""
    if home in os.environ:
        return shutil.which(compiler, path=f"{os.environ[home]}/bin")
    return shutil.which(compiler) or shutil.which(compiler, path=f"{default_home}/bin")


def buildable(compiler: str, targets: list[str], refusals: dict[str, str]) -> list[str]:
    """The `targets` that the compiler does not refuse. The others get Triton's kernels."""
    kept = [name for name in targets if name not in refusals]
    if not kept:
        reasons = "".join(f"\n{name}: {refusals[name]}" for name in targets)
        sys.exit(f"mlafuse: {compiler} builds for none of {', '.join(targets)}{reasons}")
    for name in refusals:
        print(f"mlafuse builds no native kernels for {name}: {refusals[name]}", file=sys.stderr)
    return kept


def cuda_command(nvcc: str) -> tuple[list[str], list[str]]:
    """The command and its architectures: all that nvcc knows, or those of TORCH_CUDA_ARCH_LIST."""
    offered = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).replace("_", "").split()
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    listed += "".join(f" {numbers}" for name, numbers in GENERATIONS.items() if name in listed)
    asked = re.findall(r"(\d+)\.(\d)", listed)
    wanted = [f"sm{major}{minor}" for major, minor in asked]
    targets = [name for name in known_architectures("sm") if name in (wanted or offered)]
    if not targets:
        sys.exit(f"mlafuse: TORCH_CUDA_ARCH_LIST names none of {known_architectures('sm')}")
    refusals = {name: "this nvcc predates it" for name in targets if name not in offered}
    targets = buildable(nvcc, targets, refusals)
    # Only the target 90a has wgmma. It runs on every GPU that 90 does.
    numbers = ["90a" if name == "sm90" else name[2:] for name in targets]
    codes = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [nvcc, *NVCC, *codes], targets


def hip_refusal(hipcc: str, target: str) -> str | None:
    """Why hipcc cannot build an empty file for `target`. It has no option that lists them."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.hip")
        source.touch()
        command = [hipcc, *HIPCC, f"--offload-arch={target}", "-c", str(source)]
        done = subprocess.run([*command, "-o", f"{source}.o"], capture_output=True, text=True)
    if not done.returncode:
        return None
    return done.stderr.strip() or f"hipcc exited with {done.returncode}"


def hip_command(hipcc: str) -> tuple[list[str], list[str]]:
    """The command and its architectures: all that hipcc knows, or those of PYTORCH_ROCM_ARCH."""
    wanted = re.findall(r"gfx\w+", os.environ.get("PYTORCH_ROCM_ARCH", ""))
    targets = [name for name in known_architectures("gfx") if name in wanted or not wanted]
    if not targets:
        sys.exit(f"mlafuse: PYTORCH_ROCM_ARCH names none of {known_architectures('gfx')}")
    refusals = {name: against for name in targets if (against := hip_refusal(hipcc, name))}
    targets = buildable(hipcc, targets, refusals)
    return [hipcc, *HIPCC, *(f"--offload-arch={name}" for name in targets)], targets


TOOLKITS = {
    "cuda": (find("nvcc", "CUDA_HOME", "/usr/local/cuda"), cuda_command),
    "hip": (find("hipcc", "ROCM_PATH", "/opt/rocm"), hip_command),
}
if not any(compiler for compiler, _ in TOOLKITS.values()):
    # Pip shows what a build prints only when it fails.
    if os.environ.get("MLAFUSE_BACKEND", "").strip().lower() == "native":
        sys.exit("mlafuse found no nvcc or hipcc. Set CUDA_HOME or ROCM_PATH to a toolkit.")
    print("mlafuse found no nvcc or hipcc, so it will run its Triton kernels.", file=sys.stderr)


class BuildLibraries(build_ext):
    """The libraries are loaded through ctypes, so they need neither Python's nor torch's ABI."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        compiler, make_command = TOOLKITS[ext.name.rpartition("_")[2]]
        assert compiler
        command, targets = make_command(compiler)
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        command += [*COMMON, f"-DMLAFUSE_ARCHITECTURES={':'.join(targets)}"]
        subprocess.run([*command, *ext.sources, "-o", output], check=True)


class AnyPythonWheel(bdist_wheel):
    """One wheel serves every Python on a platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(f"mlafuse.runtime.libmlafuse_{toolkit}", UNITS)
        for toolkit, (compiler, _) in TOOLKITS.items()
        if compiler
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
