"""How SGLang reads the formats in which the hosts differ."""

from dataclasses import replace
from functools import partial

from mlafuse.model.checkpoint import Files, Method, Module, Readers, Scheme, schemes
from mlafuse.model.checkpoint.methods import modelopt
from mlafuse.model.checkpoint.methods.base import BY_PATH, Reading
from mlafuse.model.checkpoint.methods.compressed_tensors import CompressedTensors
from mlafuse.model.checkpoint.methods.fp8 import Fp8
from mlafuse.model.checkpoint.methods.weight_only import AutoRound, is_regex
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.fields import Field

RENAMED = {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa", "fused_wqa_wkv": "wqkv_a"}
_GLOBS, _REGEXES = Style.GLOB | Style.PATH, Style.REGEX | Style.SUFFIX
_MODELOPT = Reading(format=Style.GLOB, fused=_GLOBS, parts=Style.PATH)
_COMPRESSED = Reading(format=Style.REGEX, fused=_REGEXES, parts=_REGEXES)
_W4AFP8 = replace(BY_PATH, unread=("ignored_layers", "modules_to_not_convert"))
# SGLang ignores each of these in every layer once an entry ends with it.
_SPILLING = ("q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


class _Spilling(modelopt.ModelOpt):
    """What SGLang loads with its own ModelOpt code."""

    def __init__(self, config: Field) -> None:
        super().__init__(config, _MODELOPT)
        self._tails = {name.rpartition(".")[2] for name in self._where.names()} & {*_SPILLING}

    def _ignores(self, module: Module) -> bool:
        if not any(tail in module.built for tail in self._tails):
            return super()._ignores(module)
        if not self._entry_for_parts(module) and self._scheme(module) != schemes.PLAIN:
            self._misread(self._where, "extends another layer's entry to", module)
        return True


class _AsW4afp8(modelopt.ModelOpt):
    """A mixed checkpoint without NVFP4. SGLang reads neither its table nor its ignore list."""

    def __init__(self, config: Field) -> None:
        super().__init__(config, replace(_MODELOPT, unread=("ignore", "exclude_modules")))
        self.name, self.kv_cache = "w4afp8", None

    def _scheme(self, module: Module) -> Scheme:
        if module.is_experts:
            return schemes.UNKNOWN
        if self._listed and super()._scheme(module) != schemes.block_scheme():
            self._misread(self._layers, "expects block FP8 in", module)
        return schemes.block_scheme()


class _Untransformed(CompressedTensors):
    def __init__(self, config: Field, files: Files) -> None:
        super().__init__(config, _COMPRESSED)

    def scheme(self, module: Module) -> Scheme:
        if self.transforms(module):
            self._misread(self._transforms, "applies no transform to", module)
        return super().scheme(module)


class _WholeNames(AutoRound):
    """SGLang takes a key of `extra_config` only if it matches a whole name."""

    def __init__(self, config: Field, files: Files) -> None:
        super().__init__(config)
        keys = (rf"re:(?:model\.)?(?:{key})$" for key in self._extra.members() if is_regex(key))
        names = (f"model.{key.removeprefix('model.')}" for key in self._extra.members())
        self._whole = Patterns(self._extra, [*self._extra.members(), *names, *keys], Style.REGEX)

    def _scheme(self, module: Module) -> Scheme:
        names = [name for leaf in (module.built, *module.parts) for name in module.spellings(leaf)]
        if self._patterns.first(names) and not self._whole.first(names):
            self._misread(self._extra, "does not apply a partial name to", module)
        return super()._scheme(module)


def _modelopt(config: Field, files: Files) -> Method:
    config = modelopt.section(config, files.modelopt)
    algorithm, layers = config["quant_algo"].word(), config["quantized_layers"]
    listed = (layers[name]["quant_algo"].word() for name in layers.members())
    if algorithm == modelopt.MIXED and {"nvfp4", "w4a16_nvfp4"}.isdisjoint(listed):
        return _AsW4afp8(config)
    if algorithm == "mxfp8":  # It goes to the native FP8 code, which knows no globs.
        return modelopt.ModelOpt(config, replace(BY_PATH, format=Style.GLOB))
    return _Spilling(config)


READERS: Readers = {
    **dict.fromkeys(("fp8", "mxfp8"), partial(Fp8, reading=BY_PATH)),
    "w4afp8": partial(Fp8, reading=_W4AFP8),
    "auto-round": _WholeNames,
    "modelopt": _modelopt,
    "compressed-tensors": _Untransformed,
}
