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
    unread: tuple[str, ...] = ()  # lists of the format that the host does not look at


BY_PATH = Reading(format=Style.PATH, fused=Style.PATH, parts=Style.PATH)


class Method:
    """A checkpoint's quantisation. This base gives one scheme to all that is not ignored."""

    kv_cache: str | None = None  # "fp8" or "nvfp4", where the checkpoint declares it
    has_blocks = False  # whether the checkpoint has block FP8 weights anywhere

    def __init__(self, name: str, ignore: Field, reading: Reading, scheme: Scheme = PLAIN) -> None:
        self.name = name
        self.warnings: dict[str, str] = {}  # the first of each kind
        self._where = ignore
        self._reading = reading
        self._ignore = Patterns(ignore, ignore.names(), reading.format | reading.fused)
        self._unread = ignore.path.endswith(reading.unread)
        self._default = scheme

    def scheme(self, module: Module) -> Scheme:
        """The module's scheme. Raises InputError if its parts differ."""
        return PLAIN if self._ignores(module) else self._scheme(module)

    def transforms(self, module: Module) -> set[str]:
        """Which of the module's "input" and "output" are rotated as the model runs."""
        return set()

    def _scheme(self, module: Module) -> Scheme:
        return self._default

    def _ignores(self, module: Module) -> bool:
        """Whether the format or the host leaves the module out. A host that does not is noted."""
        ignore, reading = self._ignore, self._reading
        whole = module.spellings(module.built, aliases=False)
        named = next((name for name in whole if name in ignore), None)
        entry = named or self._entry_for_parts(module)
        applied = named or ignore.first(whole, reading.fused)
        if entry and not module.is_experts:
            parts = (module.spellings(part, aliases=False) for part in module.parts)
            by_parts = all(ignore.first(names, reading.parts) for names in parts)
            if self._unread or not (applied or by_parts):
                self._misread(self._where, f"does not apply the entry {entry!r} to", module)
        return bool(entry or applied)

    def _entry_for_parts(self, module: Module) -> str | None:
        entries = {part: self._ignore.first(module.spellings(part)) for part in module.parts}
        ignored = [part for part, entry in entries.items() if entry]
        if ignored and len(ignored) < len(entries) and not module.is_experts:
            kept = " and ".join(part for part in entries if part not in ignored)
            raise self._where.error(
                f"in {module.parents[0]}, {' and '.join(ignored)} is ignored but {kept} is not; "
                f"they are fused into {module.built}, so ignore all of them or none"
            )
        return entries[ignored[0]] if ignored else None

    def _misread(self, where: Field, what: str, module: Module) -> None:
        outcome = "so it will build other layers than the checkpoint holds"
        cause = f"the host {what} {module.path}, {outcome}"
        self.warnings.setdefault(where.path, str(where.error(cause)))


def agreed(where: Field, module: Module, schemes: Sequence[Scheme]) -> Scheme:
    """The one scheme of a module's parts."""
    if len(set(schemes)) > 1:
        raise where.error(
            f"in {module.parents[0]}, {' and '.join(module.parts)} are quantised differently, "
            f"but they are fused into {module.built}"
        )
    return schemes[0]
