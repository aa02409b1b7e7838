"""Quantisation methods, one format a file. How a host reads each is in that host's rules."""

from collections.abc import Callable, Mapping

from mlafuse.model.checkpoint import schemes
from mlafuse.model.checkpoint.files import Files
from mlafuse.model.checkpoint.methods import modelopt, weight_only
from mlafuse.model.checkpoint.methods.base import BY_PATH, Method
from mlafuse.model.checkpoint.methods.quark import Quark
from mlafuse.model.fields import Field, excerpt

__all__ = ["Method", "Readers", "read_method"]

# By a format's name: what makes its Method from its section of the config, and from the files.
Readers = Mapping[str, Callable[[Field, Files], Method]]
_DEFAULTS: Readers = {
    "quark": lambda config, _: Quark(config),
    "auto-round": lambda config, _: weight_only.AutoRound(config),
    **dict.fromkeys(weight_only.AWQ, lambda config, _: weight_only.awq(config)),
    **dict.fromkeys(weight_only.GPTQ, lambda config, _: weight_only.Gptq(config)),
}
_ALIASES = {"compressed_tensors": "compressed-tensors", "inc": "auto-round"}
_SCHEMES = {
    **dict.fromkeys(("bitsandbytes", "gguf", "moe_wna16"), schemes.WEIGHT_ONLY),
    # These quantise experts alone, and not to FP8.
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4", "experts_int8"), schemes.PLAIN),
}


def read_method(files: Files, readers: Readers) -> Method | None:
    """The checkpoint's quantisation as a host with these readers has it, or None if it has none."""
    root = files.config
    places = (
        root["quantization_config"],
        files.modelopt,
        root["text_config"]["quantization_config"],
        root["compression_config"],
    )
    config = next((place for place in places if place and place.members()), None)
    if config is None:
        return None
    by_algorithm = config is files.modelopt or modelopt.settings(config)["quant_algo"]
    name = config["quant_method"].word("modelopt" if by_algorithm else None)
    name = "modelopt" if name.startswith("modelopt") else _ALIASES.get(name, name)
    if reader := {**_DEFAULTS, **readers}.get(name):
        return reader(config, files)
    lists = "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules", "ignore"
    ignore = config.first(*lists)
    return Method(excerpt(name), ignore, BY_PATH, _SCHEMES.get(name, schemes.UNKNOWN))
