"""The FP8 MoE guard in SGLang.

SGLang settles on one runner for the model while it resolves its arguments, and layers lay out
their weights by it. So an automatic choice can move on only there. Whether a layer's experts are
FP8, and which runner they really got, shows when it is built, which is still before weights load.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.runtime_context import get_platform
from sglang.srt.utils.aiter import use_aiter

from mlafuse.hardware import CPU, Gpu, by_architecture
from mlafuse.hosts.faults import Part
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.sglang.blocks.experts import of_fp8_config, of_layer, of_model_config
from mlafuse.hosts.sglang.rules.moe import MOE
from mlafuse.settings import Settings

logger = logging.getLogger("mlafuse")


def patches(settings: Settings) -> list[Patch]:
    """What to install in the launcher and in each scheduler."""
    guard = _Guard(settings.deny_moe, Part("has no MoE guard", settings, logger))
    return [
        Patch(model_hook, "handle_model_specific_adjustments", ("server_args",), guard.resolving),
        Patch(Fp8MoEMethod, "__init__", ("self", "quant_config"), guard.before_method),
        Patch(FusedMoE, "__init__", ("self",), guard.after_layer),
    ]


def chosen(model: torch.nn.Module) -> str | None:
    """The runner of the first FP8 experts in a built model."""
    layers = (module for module in model.modules() if isinstance(module, FusedMoE))
    return next((_runner(layer) for layer in layers if of_layer(layer)), None)


@dataclass(frozen=True)
class _Guard:
    denied: frozenset[str]
    part: Part

    def resolving(self, original: Function) -> Function:
        def adjust(server_args: Any) -> None:
            original(server_args)
            self.part.attempt(self._move_on, server_args)

        return adjust

    def before_method(self, original: Function) -> Function:
        def init(method: Any, quant_config: Any, *args: Any, **kwargs: Any) -> None:
            self.part.attempt(self._check_cutlass, quant_config)
            original(method, quant_config, *args, **kwargs)

        return init

    def after_layer(self, original: Function) -> Function:
        def init(layer: Any, *args: Any, **kwargs: Any) -> None:
            original(layer, *args, **kwargs)
            self.part.attempt(self._check, layer)

        return init

    def _move_on(self, server_args: Any) -> None:
        view = resolved_view(server_args)
        # An all-to-all back end hands over tokens in the layout of the runner that it implies.
        if view._moe_runner_backend_explicitly_set or view.moe_a2a_backend != "none":
            return
        if not (experts := of_model_config(model_config_of(server_args))):
            return
        name = view.moe_runner_backend
        if name == "auto" and use_aiter() and experts.method == "fp8":
            name = "aiter"
        if name not in ("aiter", "flashinfer_trtllm"):
            return
        gpu = _gpu()
        reasons = MOE.refusals(gpu, experts, self.denied, use_aiter())
        if gpu.known:
            moves = bool(reasons[name]) and not reasons["triton"]
        else:
            moves = name == "flashinfer_trtllm" and name in self.denied
        if moves:
            logger.warning("mlafuse: FP8 experts move from %s to triton: %s", name, reasons[name])
            declare_resolution(server_args, "mlafuse", moe_runner_backend="triton")

    def _check_cutlass(self, quant_config: Any) -> None:
        """SGLang asserts on this, without saying what would work."""
        gpu, experts = _gpu(), of_fp8_config(quant_config)
        if experts and gpu.known and get_moe_runner_backend().is_cutlass():
            MOE.choose(gpu, experts, "cutlass", self.denied, use_aiter())

    def _check(self, layer: Any) -> None:
        if not (experts := of_layer(layer)):
            return
        name, gpu = _runner(layer), _gpu()
        reasons = MOE.refusals(gpu, experts, self.denied, use_aiter())
        reason = MOE.veto(name, gpu, self.denied)
        # Of the experts that a runner does not take, these are the ones that SGLang lets through.
        if gpu.known and experts.method == "fp8" and name in ("triton", "flashinfer_trtllm"):
            reason = reasons[name]
        if reason:
            working = (
                [candidate for candidate in reasons if not reasons[candidate]]
                if gpu.known
                else None
            )
            raise MOE.refused(name, reason, working)


def _runner(layer: Any) -> str:
    return str((layer.runner_backend or get_moe_runner_backend()).value)


def _gpu() -> Gpu:
    platform = get_platform()
    if platform.is_hip:
        return by_architecture(torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0])
    # SAIL's devices report CUDA capabilities, but have kernels of their own.
    if platform.is_cuda and not platform.is_sail:
        return by_architecture(f"sm{platform.device_sm}")
    return CPU
