"""`mlafuse check`: a report on this machine that is fit to paste into a bug."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata

import torch

from mlafuse import __version__
from mlafuse.check.layer import Layer
from mlafuse.formats import Activation, CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.hardware import GPUS
from mlafuse.plan.backends import backend_for, backend_refusal, candidates, rebuilding
from mlafuse.prove import trials
from mlafuse.runtime import backends, library
from mlafuse.runtime.checks import name_of
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings

# The two differ where a last bit tips an FP8 rounding, twice over. A wrong RoPE style or a scale
# that is off by a tenth gives several times this.
_TOLERANCE = 0.02
_PEERS = re.compile("^(vllm|sglang)$|triton|aiter")
_CASES = (
    ("fp8-group128:tma:ue8m0", CacheLayout.FP8, torch.bfloat16),
    ("fp8-group128:packed:ue8m0", CacheLayout.DS_MLA, torch.bfloat16),
    ("fp8-group64:column", CacheLayout.PLAIN, torch.float16),
    ("fp8-token", CacheLayout.FP8, torch.float16),
    ("fp8-static", CacheLayout.PLAIN, torch.bfloat16),
    ("none", CacheLayout.FP8, torch.bfloat16),
)


def run() -> int:
    """Print the report. Returns 0 when the library loads and every kernel and layer passes."""
    settings = Settings.from_environment(Fusion)
    asked = settings.backend
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gpu, kernels = library.gpu_of(device), backends.installed_kernels()
    print(*_machine(device), sep="\n")
    if kernels.failure or (gpu.known and gpu.architecture not in kernels.architectures):
        print(f"\n{_without_native()}\n{rebuilding(gpu)}")
    failures, broken = 0, library.load_failure()
    for backend in candidates(Backend.AUTO):
        if against := backend_refusal(gpu, backend, kernels):
            print(f"\nThe {backend} back end cannot run: {against}.")
        else:
            failures += _kernels(backend, device, settings)
    chosen, against = backend_for(gpu, asked, kernels), backend_refusal(gpu, asked, kernels)
    if against and asked != Backend.AUTO:
        print(f"\nFAILED: the {asked} back end cannot run: {against}")
        return 1
    if against:
        print(f"\nChecking the reference ops. A host would fuse nothing here: {against}.")
    else:
        print(f"\nChecking the {chosen} ops.")
    try:
        with backends.using(chosen or Backend.REFERENCE, device):
            disagreements = _layers(device)
    except Exception as error:  # The report must still come to its end.
        print(f"FAILED: {type(error).__name__}: {error}")
        return 1
    if disagreements:
        print(f"FAILED: {disagreements} of {len(_CASES)} cases")
    elif failures:
        print("FAILED: this layer agrees, but see the kernels above")
    elif broken:
        print(f"FAILED: this layer agrees, but {broken}")
    else:
        print("Fused and unfused agree.")
    return int(bool(failures or disagreements or broken))


def _machine(device: torch.device) -> Iterator[str]:
    gpu, found = library.gpu_of(device), library.installed()
    yield f"mlafuse {__version__}, torch {torch.__version__}, {gpu.architecture}"
    if device.type == "cuda":
        facts = torch.cuda.get_device_properties(device)
        target = facts.gcnArchName if torch.version.hip else gpu.architecture
        runtime = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        yield f"GPU: {facts.name} ({target}), 1 of {torch.cuda.device_count()}, {runtime}"
        yield f"Waves of {facts.warp_size}; FP8 is {gpu.fp8_dtype}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    packages = {
        (distribution.name or "").lower(): distribution for distribution in metadata.distributions()
    }
    peers = [f"{name} {packages[name].version}" for name in packages if _PEERS.search(name)]
    yield f"Beside it: {', '.join(sorted(peers)) or 'no host and no Triton'}"
    built = found if isinstance(found, str) else ", ".join(sorted(found.architectures))
    yield f"Native library: {built}"
    # By name, as another variable of ours holds an API key.
    names = {f"MLAFUSE_{name.upper()}" for name in vars(Settings())} & set(os.environ)
    settings = [f"{name}={os.environ[name]}" for name in names]
    yield f"Settings: {' '.join(sorted(settings)) or 'none'}"


def _without_native() -> str:
    ops = {trial.op for trial in trials.every_kernel(GPUS["sm90"], Backend.NATIVE)}
    names = ", ".join(sorted(op.name for op in ops if not op.triton))
    return f"Without native kernels the ops run in Triton, which is slower and has no {names}."


def _kernels(backend: Backend, device: torch.device, settings: Settings) -> int:
    """Print a line for each kernel, and count those that fail."""
    print(f"\nThe {backend} kernels against the reference:")
    failures = 0
    for trial in trials.every_kernel(library.gpu_of(device), backend, settings):
        # Named first, in case the kernel takes the process down.
        print(f"{trial!s:<57} {trial.dtype:<10}", end="", flush=True)
        miss = trial.miss(backend, device)
        print(f"FAILED, {miss}" if miss else "ok")
        failures += bool(miss)
    return failures


def _layers(device: torch.device) -> int:
    """Print a line for each case, and count those that disagree."""
    gpu = library.gpu_of(device)
    print(f"{'input':<27}{'cache':<12}{'dtype':<10}{'residual':>9}{'prefill':>9}{'decode':>9}")
    failures = 0
    for name, layout, dtype in _CASES:
        layer = Layer(Activation.parse(name), layout, dtype, getattr(torch, gpu.fp8_dtype), device)
        errors = [
            relative_error(*pair) for pair in zip(layer.fused(), layer.unfused(), strict=True)
        ]
        agrees = all(error <= _TOLERANCE for error in errors)
        failures += not agrees
        figures = "".join(f"{error:>9.2%}" for error in errors)
        label = f"{name:<27}{layout:<12}{name_of(dtype):<10}"
        print(f"{label}{figures}  {'ok' if agrees else 'FAILED'}")
    return failures
