"""`mlafuse check`."""

import torch

from mlafuse import __version__
from mlafuse.check.formats import relative_error
from mlafuse.check.layer import Layer
from mlafuse.formats import Activation, CacheLayout
from mlafuse.ops import backends, library
from mlafuse.plan.guards import backend_refusal
from mlafuse.settings import Backend, Settings

# The two differ where a last bit tips an FP8 rounding, twice over. A wrong RoPE style or a scale
# that is off by a tenth gives several times this.
_TOLERANCE = 0.02
_CASES = (
    ("fp8-group128:tma:ue8m0", CacheLayout.FP8, torch.bfloat16),
    ("fp8-group128:packed:ue8m0", CacheLayout.DS_MLA, torch.bfloat16),
    ("fp8-group64:column", CacheLayout.PLAIN, torch.float16),
    ("fp8-token", CacheLayout.FP8, torch.float16),
    ("fp8-static", CacheLayout.PLAIN, torch.bfloat16),
    ("none", CacheLayout.FP8, torch.bfloat16),
)


def run() -> int:
    """Print a line for each case. Returns 0 when fused and unfused agree in all."""
    backend = Settings.from_environment().backend
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gpu = library.gpu_of(device)
    print(f"mlafuse {__version__}, torch {torch.__version__}, {gpu.architecture}")
    against = backend_refusal(gpu, backend, backends.installed_kernels())
    if against and backend != Backend.AUTO:
        print(f"FAILED: the {backend} back end cannot run: {against}")
        return 1
    if against:
        print(f"Checking the reference ops. A host would fuse nothing here: {against}.")
    else:
        print(f"Checking the {Backend.NATIVE if backend == Backend.AUTO else backend} ops.")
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
        label = f"{name:<27}{layout:<12}{str(dtype).removeprefix('torch.'):<10}"
        print(f"{label}{figures}  {'ok' if agrees else 'FAILED'}")
    print(f"FAILED: {failures} of {len(_CASES)} cases" if failures else "Fused and unfused agree.")
    return int(bool(failures))
