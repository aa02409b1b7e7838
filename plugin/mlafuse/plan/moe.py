"""Which back end runs FP8 experts, and why the others do not."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Literal

from mlafuse.errors import InputError, unknown
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.plan.decisions import MoeChoice
from mlafuse.plan.moe_backends import BACKENDS, BLOCK, Scheme

_FLAGS = {"vllm": "--moe-backend", "sglang": "--moe-runner-backend"}
AITER_SWITCHES = {"vllm": "VLLM_ROCM_USE_AITER", "sglang": "SGLANG_USE_AITER"}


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

    @property
    def scheme(self) -> Scheme:
        """The weights and input together, as the back ends list them."""
        return self.weights, self.inputs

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
    reasons = refusals(host, gpu, experts, denied, aiter)
    if requested not in (None, "auto"):
        if requested not in reasons:
            raise unknown(_FLAGS[host], requested, ["auto", *sorted(reasons)])
        if reason := reasons[requested]:
            raise refused(host, requested, reason, (each for each in reasons if not reasons[each]))
        return MoeChoice(requested, {})
    rejected = {}
    for name in _order(host, gpu, experts, expert_parallel):
        if reason := reasons[name] or _not_automatic(host, name, gpu, experts, aiter):
            rejected[name] = reason
        else:
            return MoeChoice(name, rejected)
    return MoeChoice(None, rejected)


def refusals(
    host: str, gpu: Gpu, experts: Experts, denied: Set[str], aiter: bool
) -> dict[str, str | None]:
    """For each back end of `host`, why it cannot run `experts`, or None."""
    return {name: _refusal(host, name, gpu, experts, denied, aiter) for name in BACKENDS[host]}


def veto(host: str, name: str, gpu: Gpu, denied: Set[str]) -> str | None:
    """Why a running host must not use `name` for any experts. An unknown GPU is left to it."""
    if name in denied:
        return "it is denied by MLAFUSE_DENY_MOE"
    backend = BACKENDS[host].get(name)
    if backend and gpu.known and gpu.architecture not in backend.architectures:
        return f"it exists for {', '.join(backend.architectures)}, not {gpu.architecture}"
    return None


def refused(host: str, name: str, reason: str, working: Iterable[str] | None) -> InputError:
    """The error for a back end that cannot run, with those that can, or None if unknown."""
    if working is None:
        advice = f"Name another in {_FLAGS[host]}"
    elif names := " or ".join(working):
        advice = f"Use {_FLAGS[host]} {names}"
    else:
        advice = f"No back end of {host} can run them on this GPU with these settings"
    return InputError(f"MoE back end {name} cannot run these FP8 experts: {reason}. {advice}.")


def _order(host: str, gpu: Gpu, experts: Experts, expert_parallel: bool) -> list[str]:
    order = list(BACKENDS[host])
    if host == "vllm" and gpu.architecture == "sm90":
        order.insert(order.index("marlin"), order.pop(order.index("humming")))
        if experts.scheme == BLOCK:
            first = "flashinfer_cutlass" if expert_parallel else "triton"
            order.insert(0, order.pop(order.index(first)))
    return order


def _refusal(
    host: str, name: str, gpu: Gpu, experts: Experts, denied: Set[str], aiter: bool
) -> str | None:
    backend, scheme = BACKENDS[host][name], experts.scheme
    if reason := veto(host, name, gpu, denied):
        return reason
    if not gpu.known:
        return f"{gpu.architecture} is not a GPU that mlafuse knows, so the host decides"
    if name == "aiter" and not aiter:
        return f"it needs {AITER_SWITCHES[host]}=1"
    if backend.schemes and scheme not in backend.schemes:
        return f"it does not take {experts}"
    architectures = backend.scheme_architectures.get(scheme, backend.architectures)
    if gpu.architecture not in architectures:
        return f"it takes {experts} only on {', '.join(architectures)}"
    methods = backend.scheme_methods.get(scheme, backend.methods)
    if methods and experts.method not in methods:
        return f"{host} does not use it for {experts} in the {experts.method} format"
    per_tensor = experts.weights == "tensor" and experts.method in ("fp8", "online")
    if (host, name) == ("sglang", "triton") and per_tensor and aiter and gpu.is_rocm:
        return "SGLANG_USE_AITER=1 reorders these weights in a way that only AITER reads"
    return None


def _not_automatic(host: str, name: str, gpu: Gpu, experts: Experts, aiter: bool) -> str | None:
    automatic = BACKENDS[host][name].automatic
    if (host, name) == ("sglang", "flashinfer_trtllm"):
        automatic = experts.method not in ("compressed-tensors", "quark")
    elif (host, name) == ("sglang", "triton") and aiter and gpu.is_rocm:
        # The adapter can steer SGLang away from AITER only for the native format.
        aiters = BACKENDS[host]["aiter"].scheme_methods.get(experts.scheme, ())
        automatic = experts.method == "fp8" or experts.method not in aiters
    return None if automatic else f"it runs only when named in {_FLAGS[host]}"
