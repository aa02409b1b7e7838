"""What quantisation methods share: an ignore list, and fused modules whose parts must agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.checkpoint.schemes import PLAIN, Scheme
from mlafuse.model.fields import Field


@dataclass(frozen=True)
class Reading:
    """How an ignore list is read: by the format, and by the host for fused and for part names."""

    format: Style
    fused: Style
    parts: Style


class Method:
    """A checkpoint's quantisation. This base gives one scheme to all that is not ignored."""

    kv_cache: str | None = None  # "fp8" or "nvfp4", where the checkpoint declares it
    has_blocks = False  # whether vLLM sees block FP8 weights anywhere in the checkpoint

    def __init__(self, name: str, ignore: Field, reading: Reading, scheme: Scheme = PLAIN) -> None:
        self.name = name
        self.warnings: dict[str, str] = {}  # the first of each kind
        self._where = ignore
        self._reading = reading
        self._ignore = Patterns(ignore, ignore.names(), reading.format | reading.fused)
        self._default = scheme

    def scheme(self, module: Module) -> Scheme:
        """The module's scheme. Raises InputError if its parts differ."""
        return PLAIN if self._ignores(module) else self._scheme(module)

    def _scheme(self, module: Module) -> Scheme:
        return self._default

    def _ignores(self, module: Module) -> bool:
        ignore, reading = self._ignore, self._reading
        whole = module.spellings(module.built, aliases=False)
        if any(name in ignore for name in whole):
            return True
        entries = {part: ignore.first(module.spellings(part)) for part in module.parts}
        ignored = [part for part, entry in entries.items() if entry is not None]
        if ignored and len(ignored) < len(entries) and not module.is_experts:
            kept = " and ".join(part for part in entries if part not in ignored)
            raise self._where.error(
                f"in {module.parents[0]}, {' and '.join(ignored)} is ignored but {kept} is not; "
                f"they are fused into {module.built}, so ignore all of them or none"
            )
        if ignore.first(whole, reading.fused) is not None:
            return True
        if ignored and not module.is_experts:
            names = (module.spellings(part, aliases=False) for part in ignored)
            if any(ignore.first(each, reading.parts) is None for each in names):
                self._misread(self._where, f"the entry {entries[ignored[0]]!r}", module)
        return bool(ignored)

    def _misread(self, where: Field, what: str, module: Module) -> None:
        cause = (
            f"the host does not apply {what} to {module.path}, so it will expect other weights "
            "than the checkpoint holds; name each projection in full"
        )
        self.warnings.setdefault(where.path, str(where.error(cause)))


def agreed(where: Field, module: Module, schemes: Sequence[Scheme]) -> Scheme:
    """The one scheme of a module's parts."""
    if len(set(schemes)) > 1:
        raise where.error(
            f"in {module.parents[0]}, {' and '.join(module.parts)} are quantised differently, "
            f"but they are fused into {module.built}"
        )
    return schemes[0]
