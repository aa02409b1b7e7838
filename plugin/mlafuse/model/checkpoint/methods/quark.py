"""AMD Quark."""

from mlafuse.formats import Quant
from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.methods.base import Method, Reading, agreed
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.checkpoint.schemes import Scheme, Weights
from mlafuse.model.fields import Field

_FP8 = "fp8_e4m3"
_WEIGHTS = {"per_tensor": Weights.TENSOR, "per_channel": Weights.CHANNEL}


class Quark(Method):
    """Exclusions, then the first override whose glob matches, then the global scheme."""

    def __init__(self, config: Field) -> None:
        reading = Reading(Style.REGEX | Style.GLOB, Style.REGEX, Style.REGEX)
        if not (everything := config["global_quant_config"]):
            raise everything.expected("an object")
        self._by_type = config["layer_type_quant_config"]["Linear"]
        super().__init__("quark", config["exclude"], reading, _scheme(self._by_type or everything))
        self._hosts_default = _scheme(everything)
        self._overrides = config["layer_quant_config"]
        self._patterns = Patterns(self._overrides, self._overrides.members(), Style.GLOB)

    def _scheme(self, module: Module) -> Scheme:
        whole = module.spellings(module.built) if module.is_experts else []
        found = [self._patterns.first(whole + module.spellings(part)) for part in module.parts]
        if None in found and self._default != self._hosts_default:
            self._misread(self._by_type, "does not apply this scheme to", module)
        parts = [self._default if key is None else _scheme(self._overrides[key]) for key in found]
        return agreed(self._overrides, module, parts)


def _stages(tensor: Field) -> list[Field]:
    """A tensor's quantisers: one, or a list in which the second quantises the first's scales."""
    return tensor.items() if isinstance(tensor.value, list) else [tensor] if tensor else []


def _scheme(config: Field) -> Scheme:
    weight_stages, input_stages = _stages(config["weight"]), _stages(config["input_tensors"])
    if not input_stages:
        return schemes.WEIGHT_ONLY if weight_stages else schemes.PLAIN
    inputs = input_stages[0]
    dtype, group = inputs["dtype"].word(), inputs["group_size"].number(0, least=-1)
    if dtype == _FP8 and group != 32 and len(weight_stages) == 1:
        return _fp8(weight_stages[0], inputs)
    microscaled = {
        ("fp4", 32): schemes.MXFP4,
        ("fp4", 16): schemes.NVFP4,
        (_FP8, 32): schemes.MXFP8,
    }
    return microscaled.get((dtype, group), schemes.UNKNOWN)


def _fp8(weight: Field, inputs: Field) -> Scheme:
    granularity, dynamic = weight["qscheme"].word(), inputs["is_dynamic"].flag()
    if weight["dtype"].word() != _FP8:
        return schemes.UNKNOWN
    if granularity == "per_block":
        block = weight["block_size"].pair()
        if not dynamic:
            raise inputs["is_dynamic"].error("false, but block weights need dynamic input")
        if inputs["group_size"].number() != block[1]:
            raise inputs["group_size"].expected(f"the weights' block width, {block[1]}")
        return schemes.block_scheme(block)
    # Quark calls an input's rows channels.
    quant = {
        (False, "per_tensor"): Quant.FP8_STATIC,
        (True, "per_tensor"): Quant.FP8_TENSOR,
        (True, "per_channel"): Quant.FP8_TOKEN,
    }.get((dynamic, inputs["qscheme"].word()))
    if quant is None or granularity not in _WEIGHTS:
        return schemes.UNKNOWN
    return Scheme(_WEIGHTS[granularity], quant)
