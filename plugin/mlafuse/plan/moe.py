"""Which back end runs FP8 experts, and why the others do not."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Literal

from mlafuse.errors import InputError, unknown
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.plan.decisions import MoeChoice
from mlafuse.plan.moe_backends import BACKENDS, BLOCK

_FLAGS = {"vllm": "--moe-backend", "sglang": "--moe-runner-backend"}
_AITER_SWITCHES = {"vllm": "VLLM_ROCM_USE_AITER", "sglang": "SGLANG_USE_AITER"}


@dataclass(frozen=True)
class Experts:
    """FP8 experts: how their weights are scaled, the input they take, and what loads them.

    `method` is fp8, compressed-tensors, quark, modelopt, or online for weights quantised while
    loading. It defaults to the usual one for such weights.
    """

    weights: Literal["tensor", "channel", "block"]
    inputs: Quant
    method: str = ""

    def __post_init__(self) -> None:
        if not self.method:
            usual = "compressed-tensors" if self.weights == "channel" else "fp8"
            object.__setattr__(self, "method", usual)

    def __str__(self) -> str:
        inputs = "16-bit" if self.inputs == Quant.NONE else self.inputs
        return f"per-{self.weights} weights with {inputs} input"


def choose_moe(
    host: str,
    gpu: Gpu,
    experts: Experts,
    requested: str | None = None,
    denied: Set[str] = frozenset(),
    aiter: bool = False,
    expert_parallel: bool = False,
) -> MoeChoice:
    """The back end that `host` ends up with, for DeepSeek's router and no all-to-all back end.

    `selected` is None when automatic selection finds nothing. A `requested` back end that cannot
    run raises InputError.
    """
    if host not in BACKENDS:
        raise unknown("--host", host, BACKENDS)
    order = _order(host, gpu, experts, expert_parallel)
    reasons = {name: _refusal(host, name, gpu, experts, denied, aiter) for name in order}
    if requested not in (None, "auto"):
        if requested not in reasons:
            raise unknown(_FLAGS[host], requested, ["auto", *sorted(order)])
        if reason := reasons[requested]:
            raise refused(host, requested, reason, (name for name in order if not reasons[name]))
        return MoeChoice(requested, {})
    rejected = {}
    for name in order:
        if reason := reasons[name] or _not_automatic(host, name, experts):
            rejected[name] = reason
        else:
            return MoeChoice(name, rejected)
    return MoeChoice(None, rejected)


def veto(host: str, name: str, gpu: Gpu, denied: Set[str]) -> str | None:
    """Why a running host must not use `name` for any experts. An unknown GPU is left to it."""
    if name in denied:
        return "it is denied by MLAFUSE_DENY_MOE"
    backend = BACKENDS[host].get(name)
    if backend and gpu.known and gpu.architecture not in backend.architectures:
        return f"it exists for {', '.join(backend.architectures)}, not {gpu.architecture}"
    return None


def refused(host: str, name: str, reason: str, working: Iterable[str]) -> InputError:
    """The error for a back end that cannot run, with those that can."""
    names = " or ".join(working)
    advice = f"Use {_FLAGS[host]} {names}" if names else "No other back end can run them either"
    return InputError(f"MoE back end {name} cannot run these FP8 experts: {reason}. {advice}.")


def _order(host: str, gpu: Gpu, experts: Experts, expert_parallel: bool) -> list[str]:
    order = list(BACKENDS[host])
    if host == "vllm" and gpu.architecture == "sm90":
        order.insert(order.index("marlin"), order.pop(order.index("humming")))
        if (experts.weights, experts.inputs) == BLOCK:
            first = "flashinfer_cutlass" if expert_parallel else "triton"
            order.insert(0, order.pop(order.index(first)))
    return order


def _refusal(
    host: str, name: str, gpu: Gpu, experts: Experts, denied: Set[str], aiter: bool
) -> str | None:
    backend, scheme = BACKENDS[host][name], (experts.weights, experts.inputs)
    if reason := veto(host, name, gpu, denied):
        return reason
    if not gpu.known:
        return f"{gpu.architecture} is not a GPU that mlafuse knows, so the host decides"
    if name == "aiter" and not aiter:
        return f"it needs {_AITER_SWITCHES[host]}=1"
    if backend.schemes and scheme not in backend.schemes:
        return f"it does not take {experts}"
    architectures = backend.scheme_architectures.get(scheme, backend.architectures)
    if gpu.architecture not in architectures:
        return f"it takes {experts} only on {', '.join(architectures)}"
    methods = backend.scheme_methods.get(scheme, backend.methods)
    if methods and experts.method not in methods:
        return f"{host} does not use it for {experts} in the {experts.method} format"
    return None


def _not_automatic(host: str, name: str, experts: Experts) -> str | None:
    # SGLang defaults to TRT-LLM's kernels only for the formats that it recognises by name.
    unnamed = (host, name, experts.method) == ("sglang", "flashinfer_trtllm", "compressed-tensors")
    if unnamed or not BACKENDS[host][name].automatic:
        return f"it runs only when named in {_FLAGS[host]}"
    return None
