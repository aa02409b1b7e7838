"""Before serving: runs each fused path beside the host's own modules, on the loaded weights.

A case calls a layer's modules as the host's forward pass does. It is run before the hooks go in and
after, so what is compared is the very code that would have served and the very code that will.
"""

import contextlib
import functools
import logging
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from mlafuse.errors import StartupError
from mlafuse.formats.batches import BATCHES
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.fusions import Fusion
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Plan
from mlafuse.prove import ranks
from mlafuse.prove.agreement import disagreement
from mlafuse.prove.edits import Edits

Results = Mapping[str, Tensor]
_KEPT_ROWS = 256
# A layer's weights are read by our kernels up to MAX_TOKENS, and by the host's GEMMs above.
_EVERY_LAYER = (
    max(tokens for tokens in BATCHES if tokens <= MAX_TOKENS),
    min(tokens for tokens in BATCHES if tokens > MAX_TOKENS),
)


@dataclass(frozen=True, eq=False)
class Case:
    """One batch through some of a host's modules.

    `run` makes the same inputs each time, writes only to scratch buffers, and takes part in no
    collective. `fusions` are those that could change its results.
    """

    label: str
    fusions: frozenset[str]
    tolerance: float
    run: Callable[[], Results]


class Hooks(Protocol):
    """What a host's adapter offers for one loaded model."""

    def cases(self, plan: Plan) -> Iterable[Case]:
        """Cases that reach every path that `plan` fuses. They must run under lesser plans too."""

    def apply(self, plan: Plan, edits: Edits) -> None:
        """Hook the model as `plan` says, with every change made through `edits`."""


class Kinds:
    """Tells the first layer of each kind from the others."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def batches(self, kind: Hashable) -> Sequence[int]:
        """Both sides of every switch between kernels for a new kind, and otherwise two batches."""
        is_new = kind not in self._seen
        self._seen.add(kind)
        return BATCHES if is_new else _EVERY_LAYER


def activations(tokens: int, width: int, like: Tensor, seed: int) -> Tensor:
    """Random rows of `like`'s dtype and device, the same for the same arguments.

    Each run of 16 values has a size of its own, or a misplaced scale would be nearly right.
    """
    generator = torch.Generator(like.device).manual_seed(seed)
    options: dict[str, Any] = {"generator": generator, "device": like.device, "dtype": torch.float}
    values = torch.randn(tokens, width, **options)
    for span in 16, 128:
        sizes = torch.rand(tokens, -(-width // span), 1, **options).mul_(3).sub_(1.5).exp2_()
        values *= sizes.expand(-1, -1, span).flatten(1)[:, :width]
    return values.to(like.dtype)


def bring_weights(modules: Iterable[torch.nn.Module], device: torch.device, edits: Edits) -> None:
    """Move offloaded weights to `device` until `edits` closes, as the host does for each layer."""
    for weight in (parameter for module in modules for parameter in module.parameters()):
        if weight.device.type != device.type:
            edits.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.to(device)


def kept(results: Results) -> dict[str, Tensor]:
    """Copies of evenly spaced rows, so that a large batch's results take little memory."""
    return {
        name: rows[:: len(rows) // _KEPT_ROWS * 2 + 1].clone() for name, rows in results.items()
    }


def prove_and_apply(
    planner: Callable[[Sequence[Obstacle]], Plan],
    hooks: Hooks,
    device: torch.device,
    *,
    strict: bool,
    log: logging.Logger,
    groups: Sequence[Any],
) -> Plan:
    """Leave the model hooked with the fusions that match the host on every rank; return that plan.

    `planner` decides with further obstacles. Every rank of `groups` must call this.
    """
    misses: list[Obstacle] = []
    while True:
        plan = planner(misses)
        with Edits() as edits:
            own = _Proof(hooks, device, lambda more: planner([*misses, *more])).misses(edits)
            if not (found := ranks.gather(own, groups)):
                edits.keep()
                return plan
        for miss, place in found.items():
            if any(miss.fusions <= earlier.fusions for earlier in misses):
                continue  # Another rank's figures for the same fault.
            reason = place + miss.reason
            if strict:
                raise StartupError(f"MLAFUSE_STRICT=1, and {_names(miss.fusions)} missed: {reason}")
            log.warning("mlafuse stands %s down: %s", _names(miss.fusions), reason)
            misses.append(Obstacle(reason, miss.fusions))


@dataclass
class _Proof:
    """One round of the proof, on one rank."""

    hooks: Hooks
    device: torch.device
    planner: Callable[[Sequence[Obstacle]], Plan]

    def misses(self, edits: Edits) -> list[Obstacle]:
        """What fails. If nothing does, the hooks are left in `edits`."""
        plan = self.planner(())
        if not plan.enabled:
            return []
        try:
            with _own_stream(self.device):
                cases = [case for case in self.hooks.cases(plan) if case.fusions & plan.enabled]
                host = {case: _attempt(case) for case in cases}
            results = {
                case: outcome for case, outcome in host.items() if not isinstance(outcome, str)
            }
            if unproven := [case for case in cases if case not in results]:
                return [
                    Obstacle(f"the host's own path {host[case]}", case.fusions & plan.enabled)
                    for case in unproven
                ]
            if not (faults := self._faults(plan, results, edits)):
                return []
            edits.close()
            return self._blame(plan, {case: results[case] for case in faults}) or [
                Obstacle(fault, case.fusions & plan.enabled) for case, fault in faults.items()
            ]
        except Exception as error:  # The other ranks are waiting for this one's findings.
            return [Obstacle(f"the proof against the host {_raised(error)}", plan.enabled)]

    def _faults(self, plan: Plan, host: Mapping[Case, Results], edits: Edits) -> dict[Case, str]:
        """Hook the model as `plan` says. The cases that then differ from the host's results."""
        self.hooks.apply(plan, edits)
        faults = {}
        with _own_stream(self.device):
            for case, want in host.items():
                if isinstance(got := _attempt(case), str):
                    faults[case] = f"the fused path {got}"
                elif fault := disagreement(got, want, case.tolerance):
                    faults[case] = f"in {case.label}, {fault}"
        return faults

    def _blame(self, plan: Plan, host: Mapping[Case, Results]) -> list[Obstacle]:
        """Turn the fusions on one by one, and object to each with which a case begins to fail."""
        bases = _bases(plan)
        waiting = sorted(Fusion, key=lambda fusion: fusion not in bases)
        blamed: list[Obstacle] = []
        trusted: frozenset[str] = frozenset()
        while waiting:
            waiting.pop(0)
            lesser = self.planner([*blamed, Obstacle("not tried yet", frozenset(waiting))])
            if not (added := lesser.enabled - trusted):
                continue
            with Edits() as edits:
                affected = {case: host[case] for case in host if case.fusions & added}
                faults = self._faults(lesser, affected, edits)
            if faults:
                blamed.append(Obstacle(next(iter(faults.values())), added))
            else:
                trusted |= added
        return blamed


def _bases(plan: Plan) -> set[str]:
    """The fusions that a host's hooks need for others, and that need only each other."""
    specs = {spec.name: spec for spec in plan.launch.fusions}
    needs = [(need.base, planned.layer) for planned in plan.layers for need in planned.layer.needs]
    bases = {base for base, _ in needs}
    return {base for base, layer in needs if bases.issuperset(specs[base].needs(layer))}


def _attempt(case: Case) -> Results | str:
    try:
        return case.run()
    except Exception as error:  # A changed host, or another plugin, can fail in any way.
        return f"through {case.label} {_raised(error)}"


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__}: {textwrap.shorten(str(error), width=300)}"


def _names(fusions: frozenset[str]) -> str:
    return ", ".join(fusion for fusion in Fusion if fusion in fusions)


@contextlib.contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """Hosts serve on streams of their own, where a launch on the default one would be a race."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            stack.callback(torch.cuda.synchronize, device)
            stack.enter_context(torch.cuda.stream(_stream(device)))
        yield


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
