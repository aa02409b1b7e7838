"""Quantisation methods, one format a file."""

from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.files import Files
from mlafuse.model.checkpoint.methods.base import Method, Reading
from mlafuse.model.checkpoint.methods.compressed_tensors import CompressedTensors
from mlafuse.model.checkpoint.methods.fp8 import Fp8
from mlafuse.model.checkpoint.methods.modelopt import ModelOpt, settings
from mlafuse.model.checkpoint.methods.quark import Quark
from mlafuse.model.checkpoint.patterns import Style
from mlafuse.model.fields import excerpt

__all__ = ["Method", "ModelOpt", "read_method"]

_WEIGHT_ONLY = (
    *("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin"),
    *("bitsandbytes", "gguf", "moe_wna16"),
)
# These quantise experts alone, and not to FP8.
_EXPERTS_ONLY = ("mxfp4", "gpt_oss_mxfp4", "experts_int8")
_SCHEMES = {
    "mxfp8": schemes.MXFP8,
    **dict.fromkeys(_WEIGHT_ONLY, schemes.WEIGHT_ONLY),
    **dict.fromkeys(_EXPERTS_ONLY, schemes.PLAIN),
}


def read_method(files: Files, host: str) -> Method | None:
    """The checkpoint's quantisation as `host` reads it, or None if it has none."""
    root = files.config
    places = (
        root["quantization_config"],
        files.modelopt,
        root["text_config"]["quantization_config"],
        root["compression_config"],
    )
    config = next((each for each in places if each and each.members()), None)
    if config is None:
        return None
    if not config["quant_method"] and (config is files.modelopt or settings(config)["quant_algo"]):
        return ModelOpt(config, files.modelopt, host)
    name = config["quant_method"].word()
    if name.startswith("modelopt"):
        return ModelOpt(config, files.modelopt, host)
    if name in ("fp8", "w4afp8"):
        return Fp8(name, config, root["text_config"] or root, host)
    if name in ("compressed-tensors", "compressed_tensors"):
        return CompressedTensors(config, host)
    if name == "quark":
        return Quark(config)
    ignore = config["ignored_layers"] or config["modules_to_not_convert"]
    reading = Reading(Style.PATH, Style.PATH, Style.PATH)
    return Method(excerpt(name), ignore, reading, _SCHEMES.get(name, schemes.UNKNOWN))
