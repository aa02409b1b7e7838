"""compressed-tensors. Its own library imports torch, so its config is read here."""

from mlafuse.formats import Quant, int4
from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.methods.base import Method, Reading, agreed
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.checkpoint.schemes import Scheme, Weights
from mlafuse.model.fields import Field

_STRATEGIES = ("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head")


class CompressedTensors(Method):
    """Groups of targets, each with a scheme. A name or regex beats the class name Linear."""

    def __init__(self, config: Field, reading: Reading) -> None:
        super().__init__("compressed-tensors", config["ignore"], reading)
        self._groups = groups = config["config_groups"]
        self._schemes: dict[str, Scheme] = {}
        for group in (groups[name] for name in groups.members()):
            if not group["targets"]:
                raise group["targets"].expected("a list")
            targets = group["targets"].names()
            # Such a group quantises the query and the cache, and has no weights.
            if not (len(targets) == 1 and targets[0].endswith("Attention")):
                self._schemes |= dict.fromkeys(targets, _scheme(group))
        self._targets = Patterns(groups, self._schemes, Style.REGEX)
        self._classes = {
            target.lower(): target_scheme for target, target_scheme in self._schemes.items()
        }
        self.has_blocks = any(scheme.block for scheme in self._schemes.values())
        if _kind(config["kv_cache_scheme"]) == ("float", 8):
            self.kv_cache = "fp8"
        self._transforms = transforms = config["transform_config"]["config_groups"]
        # The others are folded into the weights.
        self._online = [
            (step["location"].word(), _patterns(step["targets"]), _patterns(step["ignore"]))
            for name in transforms.members()
            for step in transforms[name]["apply"].items()
            if step["location"].word() in ("input", "output")
        ]

    def transforms(self, module: Module) -> set[str]:
        names = [name for part in module.parts for name in module.spellings(part)]
        return {
            location
            for location, targets, ignore in self._online
            if ("Linear" in targets or targets.first(names)) and not ignore.first(names)
        }

    def _scheme(self, module: Module) -> Scheme:
        targets = [self._targets.first(module.spellings(part)) for part in module.parts]
        fallback = self._classes.get("linear", schemes.PLAIN)
        if module.is_experts:
            by_class = self._classes.get("routedexperts") or self._classes.get("fusedmoe")
            fallback = by_class or fallback
        elif (whole := self._targets.first(module.spellings(module.built))) is not None:
            return self._schemes[whole]
        parts = [fallback if target is None else self._schemes[target] for target in targets]
        return agreed(self._groups, module, parts)


def _patterns(names: Field) -> Patterns:
    entries = [names.value] if isinstance(names.value, str) else names.names()
    return Patterns(names, entries, Style.REGEX)


def _kind(tensor: Field) -> tuple[str, int]:
    return tensor["type"].choice(("int", "float"), "int"), tensor["num_bits"].number(8)


def _strategy(tensor: Field) -> str:
    size = tensor["group_size"].number(0, least=-1)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    return tensor["strategy"].choice(_STRATEGIES, implied)


def _scheme(group: Field) -> Scheme:
    weights, inputs = group["weights"], group["input_activations"]
    if not weights:
        return schemes.PLAIN
    if not inputs.members():
        return schemes.INT4 if _is_grouped_int4(weights) else schemes.WEIGHT_ONLY
    kind, strategy = _kind(inputs), _strategy(weights)
    if kind == _kind(weights) == ("float", 8) and strategy in ("tensor", "channel", "block"):
        return _fp8(weights, inputs)
    microscaled = {
        ("float", 4, 16): schemes.NVFP4,
        ("float", 4, 32): schemes.MXFP4,
        ("float", 8, 32): schemes.MXFP8,
    }
    return microscaled.get((*kind, inputs["group_size"].number(0, least=-1)), schemes.UNKNOWN)


def _is_grouped_int4(weights: Field) -> bool:
    """Ordering by activations scatters a group's inputs, unless it was only used to calibrate."""
    return (
        (weights["num_bits"].value, weights["group_size"].value) == (4, int4.GROUP)
        and _kind(weights) == ("int", 4)
        and weights["symmetric"].flag(default=True)
        and weights["actorder"].value in (None, False, "weight", "static")
    )


def _fp8(weights: Field, inputs: Field) -> Scheme:
    dynamic, strategy = inputs["dynamic"].flag(), _strategy(weights)
    if strategy == "block":
        block = weights["block_structure"].pair()
        if not dynamic:
            raise inputs["dynamic"].error("false, but block weights need dynamic input")
        if inputs["group_size"].number(block[1]) != block[1]:
            raise inputs["group_size"].expected(f"the weights' block width, {block[1]}")
        return schemes.block_scheme(block)
    if dynamic:
        # Both hosts scale by token, whatever strategy the checkpoint names.
        return Scheme(Weights(strategy), Quant.FP8_TOKEN)
    if _strategy(inputs) != "tensor":
        raise inputs["strategy"].expected("tensor, since the input is not dynamic")
    return Scheme(Weights(strategy), Quant.FP8_STATIC)
