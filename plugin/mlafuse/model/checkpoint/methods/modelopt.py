"""NVIDIA ModelOpt, from config.json or hf_quant_config.json."""

from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.methods.base import Method, Reading, agreed
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Style
from mlafuse.model.checkpoint.schemes import Scheme
from mlafuse.model.fields import Field

_MIXED = "mixed_precision"
_ALGORITHMS = {
    "fp8": schemes.STATIC,
    "fp8_per_channel_per_token": schemes.PER_TOKEN,
    "fp8_pb_wo": schemes.block_scheme(),  # Despite the name, vLLM quantises its input.
    "mxfp8": schemes.MXFP8,
    "nvfp4": schemes.NVFP4,
    "w4a16_nvfp4": schemes.WEIGHT_ONLY,
    "w4a16_awq": schemes.WEIGHT_ONLY,
    "int8_pb_wo": schemes.WEIGHT_ONLY,
}
_READINGS = {
    "vllm": Reading(Style.GLOB, Style.GLOB | Style.SUBSTRING, Style.EXACT),
    "sglang": Reading(Style.GLOB, Style.GLOB | Style.PATH, Style.GLOB | Style.PATH),
}
# SGLang ignores each of these in every layer once an entry ends with it.
_SPILLING = ("q_b_proj", "kv_a_proj_with_mqa")


def settings(config: Field) -> Field:
    """The object that holds quant_algo; hf_quant_config.json nests it."""
    return config["quantization"] or config


class ModelOpt(Method):
    """One algorithm for every layer, or with MIXED_PRECISION one for each layer listed."""

    def __init__(self, config: Field, beside: Field | None, host: str) -> None:
        config = settings(config)
        self.algorithm = algorithm = config["quant_algo"].word()
        other = settings(beside)["quant_algo"] if beside else None
        if other and other.word() != algorithm:
            raise other.expected(f"{algorithm.upper()}, as in {config.file}")
        if beside and algorithm == _MIXED and not config["quantized_layers"]:
            config = settings(beside)
        ignore = config["ignore"] or config["exclude_modules"]
        super().__init__("modelopt", ignore, _READINGS[host], _scheme(algorithm, config))
        self._layers = layers = config["quantized_layers"]
        self._listed: dict[str, Scheme] = {}
        if algorithm == _MIXED:
            if not layers.members():
                raise layers.error("empty, but MIXED_PRECISION needs it")
            self._listed = {name: _listed(layers[name]) for name in layers.members()}
        self.has_blocks = any(each.block for each in (self._default, *self._listed.values()))
        self.kv_cache = _kv_cache(config)
        self._sglang = host == "sglang"
        self._tails = {each.rpartition(".")[2] for each in ignore.names()}.intersection(_SPILLING)

    def _ignores(self, module: Module) -> bool:
        spills = self._sglang and any(tail in module.built for tail in self._tails)
        return super()._ignores(module) or spills

    def _scheme(self, module: Module) -> Scheme:
        if self.algorithm != _MIXED:
            return self._default
        if whole := self._find(module, module.built):
            return whole
        parts = [self._find(module, part) or schemes.PLAIN for part in module.parts]
        return agreed(self._layers, module, parts)

    def _find(self, module: Module, leaf: str) -> Scheme | None:
        return next(filter(None, map(self._listed.get, module.spellings(leaf))), None)


def _scheme(algorithm: str, config: Field) -> Scheme:
    groups = config["config_groups"]
    inputs = [groups[name]["input_activations"] for name in groups.members()]
    if algorithm == "nvfp4" and inputs and not any(inputs):
        return schemes.WEIGHT_ONLY
    return _ALGORITHMS.get(algorithm, schemes.UNKNOWN)


def _listed(layer: Field) -> Scheme:
    return _ALGORITHMS.get(layer["quant_algo"].word(), schemes.UNKNOWN)


def _kv_cache(config: Field) -> str | None:
    declared = config["kv_cache_scheme"] or config["kv_cache_quant_algo"]
    if not isinstance(declared.value, dict):
        return declared.word() if declared.word("") in ("fp8", "nvfp4") else None
    if declared["type"].word("") != "float":
        return None
    bits = declared["num_bits"].number(8)
    return "nvfp4" if bits == 4 else "fp8" if bits == 8 and not declared["dynamic"].flag() else None
