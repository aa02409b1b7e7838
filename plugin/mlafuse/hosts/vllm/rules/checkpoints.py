"""How vLLM reads the formats in which the hosts differ."""

from functools import partial

from mlafuse.model import families
from mlafuse.model.checkpoint import Files, Method, Module, Readers, Scheme, schemes
from mlafuse.model.checkpoint.methods import modelopt
from mlafuse.model.checkpoint.methods.base import Reading
from mlafuse.model.checkpoint.methods.compressed_tensors import CompressedTensors
from mlafuse.model.checkpoint.methods.fp8 import Fp8
from mlafuse.model.checkpoint.model import architecture_of
from mlafuse.model.checkpoint.patterns import Style
from mlafuse.model.fields import Field

_LOOSE = Style.GLOB | Style.SUBSTRING
_FP8 = Reading(format=Style.PATH, fused=Style.EXACT, parts=Style.EXACT)
_BY_SUFFIX = (families.GLM_NEXT, families.LING)  # Their models loosen that.
# vLLM loads this format with its ModelOpt code.
_MXFP8 = Reading(
    format=Style.PATH | _LOOSE, fused=_LOOSE, parts=_LOOSE, unread=("modules_to_not_convert",)
)
_MODELOPT = Reading(format=Style.GLOB, fused=_LOOSE, parts=_LOOSE)
_COMPRESSED = Reading(format=Style.REGEX, fused=Style.REGEX, parts=Style.REGEX)
# Of a mixed checkpoint's algorithms, vLLM has no linear layer for these.
_NO_LINEAR = {"fp8_block_scales", "w4a16_awq", "w4a8_awq"}


class _ModelOpt(modelopt.ModelOpt):
    def __init__(self, config: Field, files: Files) -> None:
        super().__init__(modelopt.section(config, files.modelopt), _MODELOPT)

    def _scheme(self, module: Module) -> Scheme:
        scheme = super()._scheme(module)
        if module.is_experts or _NO_LINEAR.isdisjoint(self._algorithms(module)):
            return scheme
        self._misread(self._layers, "has no linear layer for the algorithm of", module)
        return schemes.PLAIN


def _cache_by_flag(method: Method) -> Method:
    """In these formats, vLLM's MLA layers take their cache dtype from the command line alone."""
    method.kv_cache = None
    return method


def _fp8(config: Field, files: Files, reading: Reading = _FP8) -> Method:
    if reading == _FP8 and families.family_of(architecture_of(files.config)) in _BY_SUFFIX:
        reading = Reading(format=Style.PATH, fused=Style.SUFFIX, parts=Style.SUFFIX)
    return _cache_by_flag(Fp8(config, files, reading))


READERS: Readers = {
    "fp8": _fp8,
    "w4afp8": _fp8,
    "mxfp8": partial(_fp8, reading=_MXFP8),
    "modelopt": _ModelOpt,
    "compressed-tensors": lambda config, _: _cache_by_flag(CompressedTensors(config, _COMPRESSED)),
}
