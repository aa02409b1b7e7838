"""Which back end runs FP8 experts, and why the others do not."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import ClassVar, Literal

from mlafuse.errors import InputError, unknown
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.plan.decisions import MoeChoice
from mlafuse.plan.moe_backends import MoeBackend, Scheme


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


class MoeRules:
    """How a host picks among its back ends. Each host's rules fill in the tables."""

    host: ClassVar[str]
    flag: ClassVar[str]  # names a back end
    aiter_switch: ClassVar[str]  # the variable that turns AITER on
    backends: ClassVar[Mapping[str, MoeBackend]]

    def choose(
        self,
        gpu: Gpu,
        experts: Experts,
        requested: str | None = None,
        denied: Set[str] = frozenset(),
        aiter: bool = False,
        expert_parallel: bool = False,
    ) -> MoeChoice:
        """The back end that the host ends up with, for DeepSeek's router and no all-to-all.

        `selected` is None when automatic selection finds nothing. A `requested` back end that
        cannot run raises InputError.
        """
        reasons = self.refusals(gpu, experts, denied, aiter)
        if requested not in (None, "auto"):
            if requested not in reasons:
                raise unknown(self.flag, requested, ["auto", *sorted(reasons)])
            if reason := reasons[requested]:
                working = [name for name in reasons if not reasons[name]]
                raise self.refused(requested, reason, working)
            return MoeChoice(requested, {})
        rejected: dict[str, str] = {}
        for name in self._order(gpu, experts, expert_parallel):
            if not reasons[name] and self._is_automatic(name, gpu, experts, aiter):
                return MoeChoice(name, rejected)
            rejected[name] = reasons[name] or f"it runs only when named in {self.flag}"
        return MoeChoice(None, rejected)

    def refusals(
        self, gpu: Gpu, experts: Experts, denied: Set[str], aiter: bool
    ) -> dict[str, str | None]:
        """For each back end, why it cannot run `experts`, or None."""
        return {
            name: self.veto(name, gpu, denied) or self._refusal(name, gpu, experts, aiter)
            for name in self.backends
        }

    def veto(self, name: str, gpu: Gpu, denied: Set[str]) -> str | None:
        """Why a running host must not use `name` for any experts. An unknown GPU is left to it."""
        if name in denied:
            return "it is denied by MLAFUSE_DENY_MOE"
        backend = self.backends.get(name)
        if backend and gpu.known and gpu.architecture not in backend.architectures:
            return f"it exists for {', '.join(backend.architectures)}, not {gpu.architecture}"
        return None

    def refused(self, name: str, reason: str, working: Iterable[str] | None) -> InputError:
        """The error for a back end that cannot run, with those that can, or None if unknown."""
        if working is None:
            advice = f"Name another in {self.flag}"
        elif names := " or ".join(working):
            advice = f"Use {self.flag} {names}"
        else:
            advice = f"No back end of {self.host} can run them on this GPU with these settings"
        return InputError(f"MoE back end {name} cannot run these FP8 experts: {reason}. {advice}.")

    def _order(self, gpu: Gpu, experts: Experts, expert_parallel: bool) -> list[str]:
        """The order in which automatic selection tries the back ends."""
        return list(self.backends)

    def _is_automatic(self, name: str, gpu: Gpu, experts: Experts, aiter: bool) -> bool:
        return self.backends[name].automatic

    def _refusal(self, name: str, gpu: Gpu, experts: Experts, aiter: bool) -> str | None:
        backend, scheme = self.backends[name], experts.scheme
        if not gpu.known:
            return f"{gpu.architecture} is not a GPU that mlafuse knows, so the host decides"
        if name == "aiter" and not aiter:
            return f"it needs {self.aiter_switch}=1"
        if backend.schemes and scheme not in backend.schemes:
            return f"it does not take {experts}"
        architectures = backend.scheme_architectures.get(scheme, backend.architectures)
        if gpu.architecture not in architectures:
            return f"it takes {experts} only on {', '.join(architectures)}"
        methods = backend.scheme_methods.get(scheme, backend.methods)
        if methods and experts.method not in methods:
            return f"{self.host} does not use it for {experts} in the {experts.method} format"
        return None
