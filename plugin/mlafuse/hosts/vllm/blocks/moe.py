"""The FP8 MoE guard in vLLM: vetoes inside the host's own selection, and errors with advice."""

import copy
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from mlafuse.errors import InputError
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.vllm.platform import current_gpu
from mlafuse.hosts.vllm.rules.moe import MOE
from mlafuse.plan.decisions import MoeChoice
from mlafuse.settings import Settings

# The oracle's module, and those that import `select_fp8_moe_backend` from it by name.
_SELECTORS = (
    "fused_moe.oracle.fp8",
    "quantization.fp8",
    "quantization.online.fp8",
    "quantization.modelopt",
    "quantization.quark.quark_moe",
    "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8",
)
# What the selection in progress has passed over.
_rejected: ContextVar[dict[str, str]] = ContextVar("rejected")


def patches(settings: Settings) -> list[Patch]:
    """What to install before the model is built. A veto API in the oracle would retire these."""
    modules = [importlib.import_module(f"vllm.model_executor.layers.{name}") for name in _SELECTORS]
    return [
        Patch(
            modules[0].Fp8MoEKernelOracle, "try_backend", ("self", "backend"), _vetoing(settings)
        ),
        *(
            Patch(module, "select_fp8_moe_backend", ("config",), _advising(settings))
            for module in modules
        ),
    ]


def chosen(model: torch.nn.Module) -> MoeChoice | None:
    """The back end of the first FP8 experts in a model that was built under `patches`."""
    configs = (getattr(module, "moe_config", None) for module in model.modules())
    return next(filter(None, (getattr(config, "mlafuse_choice", None) for config in configs)), None)


def _vetoing(settings: Settings) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def try_backend(self: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
            name = _name(backend)
            if reason := MOE.veto(name, current_gpu(), settings.deny_moe):
                kernel, rejections = None, [(None, reason)]
            else:
                kernel, rejections = original(self, backend, *args, **kwargs)
            if kernel is None and rejections:
                _rejected.get({}).setdefault(name, rejections[-1][1])
            return kernel, rejections

        return try_backend

    return wrap


def _advising(settings: Settings) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def select(config: Any, *args: Any, **kwargs: Any) -> Any:
            def works(name: str) -> bool:
                asking = copy.copy(config)
                asking.moe_backend = name
                try:
                    original(asking, *args, **kwargs)
                except ValueError:
                    return False
                return True

            rejected: dict[str, str] = {}
            token = _rejected.set(rejected)
            try:
                backend, kernel = original(config, *args, **kwargs)
            except (ValueError, NotImplementedError) as error:
                failure = _failure(config.moe_backend, error, dict(rejected), works, settings)
                raise failure from error
            finally:
                _rejected.reset(token)
            # NONE stands for weights that are only read, to be quantised anew.
            if backend.name != "NONE":
                rejected.pop(_name(backend), None)
                config.mlafuse_choice = MoeChoice(_name(backend), rejected)
            return backend, kernel

        return select

    return wrap


def _failure(
    requested: str,
    error: Exception,
    rejected: dict[str, str],
    works: Callable[[str], bool],
    settings: Settings,
) -> InputError:
    said = str(error).rstrip(".")
    if requested == "auto":
        reason = "; ".join(f"{name}: {why}" for name, why in rejected.items()) or said
    else:
        # vLLM turns CUTLASS down for some formats without a look at the GPU.
        reason = MOE.veto(requested, current_gpu(), settings.deny_moe) or said
    return MOE.refused(requested, reason, filter(works, MOE.backends))


def _name(backend: Any) -> str:
    """The name that --moe-backend has for a member of Fp8MoeBackend."""
    name = backend.name.lower().removeprefix("batched_")
    return {"vllm_cutlass": "cutlass", "deepgemm": "deep_gemm"}.get(name, name)
