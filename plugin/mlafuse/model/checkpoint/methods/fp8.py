"""Native FP8: quant_method "fp8", and "mxfp8" and "w4afp8", whose configs have the same shape."""

from mlafuse.model.checkpoint.files import Files
from mlafuse.model.checkpoint.methods.base import Method, Reading
from mlafuse.model.checkpoint.modules import Module
from mlafuse.model.checkpoint.schemes import (
    DYNAMIC,
    MXFP4_EXPERTS,
    MXFP8,
    STATIC,
    UNKNOWN,
    Scheme,
    block_scheme,
)
from mlafuse.model.fields import Field

_FIXED = {"mxfp8": MXFP8, "w4afp8": block_scheme()}


class Fp8(Method):
    """One scheme for every layer but those listed."""

    def __init__(self, config: Field, files: Files, reading: Reading) -> None:
        name, ignore = config["quant_method"].word(), config["ignored_layers"]
        if not ignore.names():
            ignore = config["modules_to_not_convert"]
        scheme = _FIXED.get(name) or _scheme(config)
        super().__init__(name, ignore, reading, scheme)
        self.has_blocks = scheme.block is not None
        if config["kv_cache_quant_algo"].word("") == "fp8":
            self.kv_cache = "fp8"
        model = files.config["text_config"] or files.config
        stored = config["store_dtype"] or config["expert_dtype"] or model["expert_dtype"]
        formats = (name, stored.word(""), config["moe_quant_algo"].word(""))
        self._experts = UNKNOWN if any("4" in name for name in formats) else scheme
        if formats == ("fp8", "fp4", ""):
            self._experts = MXFP4_EXPERTS

    def _scheme(self, module: Module) -> Scheme:
        return self._experts if module.is_experts else self._default


def _scheme(config: Field) -> Scheme:
    static = config["activation_scheme"].choice(("static", "dynamic")) == "static"
    if not config["weight_block_size"]:
        return STATIC if static else DYNAMIC
    if static:
        raise config["activation_scheme"].error("static, but weight_block_size needs dynamic")
    return block_scheme(config["weight_block_size"].pair(), config["scale_fmt"].word("") == "ue8m0")
