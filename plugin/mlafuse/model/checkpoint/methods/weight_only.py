"""AWQ, GPTQ and AutoRound. What matters of them is which layers they leave in 16 bits."""

from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.methods.base import BY_PATH, Method, Reading, agreed
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.checkpoint.schemes import Scheme
from mlafuse.model.fields import Field

AWQ = ("awq", "auto_awq", "awq_marlin")
GPTQ = ("gptq", "auto_gptq", "gptq_marlin")


def awq(config: Field) -> Method:
    """An entry of its list may be any part of a name."""
    reading = Reading(format=Style.SUBSTRING, fused=Style.SUBSTRING, parts=Style.SUBSTRING)
    ignore = config["modules_to_not_convert"]
    return Method(config["quant_method"].word(), ignore, reading, schemes.WEIGHT_ONLY)


class Gptq(Method):
    """The first regex of `dynamic` that matches decides, and "-:" before it leaves a layer out."""

    def __init__(self, config: Field) -> None:
        name, ignore = config["quant_method"].word(), config["modules_to_not_convert"]
        super().__init__(name, ignore, BY_PATH, schemes.WEIGHT_ONLY)
        self._rules = config["dynamic"]
        self._skips = {
            f"re:{key.removeprefix('-:').removeprefix('+:')}": key.startswith("-:")
            for key in self._rules.members()
        }
        self._patterns = Patterns(self._rules, self._skips, Style.REGEX)

    def _scheme(self, module: Module) -> Scheme:
        paths = module.spellings(module.built)
        rules = (self._patterns.first(paths + module.spellings(part)) for part in module.parts)
        parts = [schemes.PLAIN if rule and self._skips[rule] else self._default for rule in rules]
        return parts[0] if module.is_experts else agreed(self._rules, module, parts)


def is_regex(key: str) -> bool:
    """Whether AutoRound takes a key for a regex. A dot does not make it one."""
    return not set(key).isdisjoint("*+?^$()[]{}|\\")


class AutoRound(Method):
    """Blocks to quantise, and in `extra_config` the bits of single layers, by name or regex."""

    def __init__(self, config: Field) -> None:
        # Its data types are many, and mlafuse serves none of them.
        super().__init__("auto-round", config["ignored_layers"], BY_PATH, schemes.UNKNOWN)
        blocks = config.first("block_name_to_quantize", "to_quant_block_names")
        names = blocks.value.split(",") if isinstance(blocks.value, str) else blocks.names()
        self._blocks = tuple(names)
        self._extra = extra = config["extra_config"]
        self._bits = {
            f"re:.*(?:{key})" if is_regex(key) else key: extra[key]["bits"].number(1)
            for key in extra.members()
        }
        self._patterns = Patterns(extra, self._bits, Style.SUFFIX | Style.REGEX)

    def _scheme(self, module: Module) -> Scheme:
        paths = module.spellings(module.built)
        inside = not self._blocks or any(path.startswith(self._blocks) for path in paths)
        keys = (self._patterns.first(paths + module.spellings(part)) for part in module.parts)
        narrow = (self._bits[key] < 16 if key else inside for key in keys)
        return agreed(
            self._extra, module, [self._default if width else schemes.PLAIN for width in narrow]
        )
