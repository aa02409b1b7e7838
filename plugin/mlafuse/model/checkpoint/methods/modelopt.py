"""NVIDIA ModelOpt, from config.json or hf_quant_config.json."""

from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.methods.base import Method, Reading, agreed
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.schemes import Scheme
from mlafuse.model.fields import Field

MIXED = "mixed_precision"
_ALGORITHMS = {
    "fp8": schemes.STATIC,
    "fp8_per_channel_per_token": schemes.PER_TOKEN,
    "fp8_pb_wo": schemes.block_scheme(),  # Despite the name, its input is quantised.
    "fp8_block_scales": schemes.block_scheme(),
    "w8a16_fp8": schemes.WEIGHT_ONLY,
    "mxfp8": schemes.MXFP8,
    "nvfp4": schemes.NVFP4,
    "w4a16_nvfp4": schemes.WEIGHT_ONLY,
    "w4a16_awq": schemes.WEIGHT_ONLY,
    "int8_pb_wo": schemes.WEIGHT_ONLY,
}


def settings(config: Field) -> Field:
    """The object that holds quant_algo; hf_quant_config.json nests it."""
    return config["quantization"] or config


def section(config: Field, beside: Field | None) -> Field:
    """The settings in force. Only hf_quant_config.json may have a mixed checkpoint's table."""
    config = settings(config)
    algorithm = config["quant_algo"].word()
    other = settings(beside)["quant_algo"] if beside else None
    if other and other.word() != algorithm:
        raise other.expected(f"{algorithm.upper()}, as in {config.file}")
    if beside and other and algorithm == MIXED and not config["quantized_layers"]:
        return settings(beside)
    return config


class ModelOpt(Method):
    """One algorithm for every layer, or with MIXED_PRECISION one for each layer listed."""

    def __init__(self, config: Field, reading: Reading) -> None:
        """`config` is what `section` returns."""
        self.algorithm = algorithm = config["quant_algo"].word()
        ignore = config.first("ignore", "exclude_modules")
        super().__init__("modelopt", ignore, reading, _scheme(algorithm, config))
        self._layers = layers = config["quantized_layers"]
        listed = layers.members() if algorithm == MIXED else ()
        self._listed = {name: layers[name]["quant_algo"].word() for name in listed}
        used = (_ALGORITHMS.get(name) for name in {algorithm, *self._listed.values()})
        self.has_blocks = any(scheme and scheme.block for scheme in used)
        self.kv_cache = _kv_cache(config)

    def _scheme(self, module: Module) -> Scheme:
        if self.algorithm != MIXED:
            return self._default
        if not self._listed:
            raise self._layers.error("empty, but MIXED_PRECISION needs it")
        parts = [
            _ALGORITHMS.get(name, schemes.UNKNOWN) if name else schemes.PLAIN
            for name in self._algorithms(module)
        ]
        return agreed(self._layers, module, parts)

    def _algorithms(self, module: Module) -> list[str | None]:
        """What the table has for the module as a whole, or else for each of its parts."""
        whole, *parts = (
            next(filter(None, map(self._listed.get, module.spellings(leaf))), None)
            for leaf in (module.built, *module.parts)
        )
        return [whole] if whole else parts


def _scheme(algorithm: str, config: Field) -> Scheme:
    groups = config["config_groups"]
    inputs = [groups[name]["input_activations"] for name in groups.members()]
    if algorithm == "nvfp4" and inputs and not any(inputs):
        return schemes.WEIGHT_ONLY
    return _ALGORITHMS.get(algorithm, schemes.UNKNOWN)


def _kv_cache(config: Field) -> str | None:
    declared = config["kv_cache_scheme"] or config["kv_cache_quant_algo"]
    if not isinstance(declared.value, dict):
        return declared.word() if declared.word("") in ("fp8", "nvfp4") else None
    if declared["type"].word("") != "float":
        return None
    bits = declared["num_bits"].number(8)
    return "nvfp4" if bits == 4 else "fp8" if bits == 8 and not declared["dynamic"].flag() else None
