"""Every fusion's timed steps in one class, for peers to subclass and for mlafuse itself."""

from typing import Any

from mlafuse.fusions import WINDOWED, modules
from mlafuse.runtime.workload import Workload

_MODULES = modules("bench")


def _joined(name: str) -> Any:
    """A fusion's class may extend an earlier fusion's, so later ones come first."""
    return type(name, tuple(getattr(module, name) for module in reversed(_MODULES)), {})


Steps: Any = _joined("Steps")  # A kernel that a peer lacks raises NotImplementedError.
Ours: Any = _joined("Ours")


def ops_of(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    folders = modules("bench", sorted(WINDOWED)) if work.layer and work.layer.windowed else _MODULES
    return [name for module in folders for name in module.timed(work)]
