"""AWQ, GPTQ and AutoRound. What matters of them is which layers they leave in 16 bits."""

from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.methods.base import BY_PATH, Method, Reading, agreed
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.checkpoint.schemes import Scheme
from mlafuse.model.fields import Field

AWQ = ("awq", "auto_awq", "awq_marlin")
GPTQ = ("gptq", "auto_gptq", "gptq_marlin")
_REGEX_SIGNS = frozenset("*+?^$()[]{}|\\")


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
        rule = self._patterns.first(module.spellings(module.built))
        return schemes.PLAIN if rule and self._skips[rule] else self._default


class AutoRound(Method):
    """Blocks to quantise, and in `extra_config` the settings of single layers, by name or regex."""

    def __init__(self, config: Field) -> None:
        super().__init__(
            "auto-round", config["ignored_layers"], BY_PATH, _auto_round(config, config)
        )
        blocks = config.first("block_name_to_quantize", "to_quant_block_names")
        names = blocks.value.split(",") if isinstance(blocks.value, str) else blocks.names()
        self._blocks = tuple(names)
        self._extra = extra = config["extra_config"]
        self._schemes = {
            f"re:.*(?:{key})" if _REGEX_SIGNS & set(key) else key: _auto_round(extra[key], config)
            for key in extra.members()
        }
        self._patterns = Patterns(extra, self._schemes, Style.SUFFIX | Style.REGEX)

    def _scheme(self, module: Module) -> Scheme:
        if (whole := self._patterns.first(module.spellings(module.built))) is not None:
            return self._schemes[whole]
        paths = module.spellings(module.built)
        inside = not self._blocks or any(path.startswith(self._blocks) for path in paths)
        default = self._default if inside else schemes.PLAIN
        keys = [self._patterns.first(module.spellings(part)) for part in module.parts]
        parts = [default if key is None else self._schemes[key] for key in keys]
        return agreed(self._extra, module, parts)


def _auto_round(layer: Field, config: Field) -> Scheme:
    if (layer["bits"] or config["bits"]).number() >= 16:
        return schemes.PLAIN
    integers = config["data_type"].word("int") == "int" and config["act_bits"].number(16) >= 16
    return schemes.WEIGHT_ONLY if integers else schemes.UNKNOWN
