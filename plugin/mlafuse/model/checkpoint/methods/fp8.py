"""Native FP8: quant_method "fp8", and "w4afp8", whose linear layers are the same."""

from mlafuse.model.checkpoint.methods.base import Method, Reading
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.patterns import Style
from mlafuse.model.checkpoint.schemes import DYNAMIC, STATIC, UNKNOWN, Scheme, block_scheme
from mlafuse.model.fields import Field

_READINGS = {
    "vllm": Reading(Style.PATH, Style.EXACT, Style.EXACT),
    "sglang": Reading(Style.PATH, Style.PATH, Style.PATH),
}


class Fp8(Method):
    """One scheme for every layer but those listed."""

    def __init__(self, name: str, config: Field, model: Field, host: str) -> None:
        ignore = config["ignored_layers"]
        if not ignore.names():
            ignore = config["modules_to_not_convert"]
        scheme = block_scheme() if name == "w4afp8" else _scheme(config)
        super().__init__(name, ignore, _READINGS[host], scheme)
        self.has_blocks = scheme.block is not None
        if host == "sglang" and config["kv_cache_quant_algo"].word("") == "fp8":
            self.kv_cache = "fp8"
        stored = config["store_dtype"] or config["expert_dtype"] or model["expert_dtype"]
        formats = (name, stored.word(""), config["moe_quant_algo"].word(""))
        self._narrow_experts = any("4" in each for each in formats)

    def _scheme(self, module: Module) -> Scheme:
        return UNKNOWN if module.is_experts and self._narrow_experts else self._default


def _scheme(config: Field) -> Scheme:
    static = config["activation_scheme"].choice(("static", "dynamic")) == "static"
    if not config["weight_block_size"]:
        return STATIC if static else DYNAMIC
    if static:
        raise config["activation_scheme"].error("static, but weight_block_size needs dynamic")
    return block_scheme(config["weight_block_size"].pair(), config["scale_fmt"].word("") == "ue8m0")
