"""What a prediction needs to know of a host."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from mlafuse.errors import InputError, unknown
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.hosts.line import Line
from mlafuse.hosts.options import FLAGS, Options, flag_of
from mlafuse.model.checkpoint import Method, Model, Module, Readers, Scheme
from mlafuse.model.layer import Cache, Layer, Projection
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Launch
from mlafuse.plan.moe import MoeRules
from mlafuse.plan.spec import Spec

_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("auto", "bfloat16", "float16", "float32")
}


@dataclass(frozen=True)
class Attention:
    """The attention back end, if the host has one that fits, and its cache."""

    backend: str | None
    cache: Cache


@dataclass(frozen=True)
class Online:
    """What a value of --quantization does to 16-bit weights. None leaves them alone."""

    linear: Scheme | None
    experts: Scheme | None


class Prediction(ABC):
    """One host about to serve one model. `notes` collects what the operator should know."""

    TITLE: ClassVar[str]
    MOE: ClassVar[MoeRules]
    READERS: ClassVar[Readers]
    RENAMED: ClassVar[Mapping[str, str]] = {}  # its own names for modules
    FUSIONS: ClassVar[tuple[Spec, ...]]
    PROGRAMS: ClassVar[Collection[tuple[str, ...]]]  # the words that start it
    SWITCH: ClassVar[tuple[str, ...]]  # the arguments that turn the plugin on
    # Options with which it starts only beside further flags, which are the operator's to choose.
    INCOMPLETE: ClassVar[Collection[str]]
    SHARED_EXPERTS: ClassVar[Collection[int]]  # how many a MoE block may have, to be hooked
    ONLINE: ClassVar[Mapping[str, Online]]
    # For options that name something: the host's valid names.
    CHOICES: ClassVar[Mapping[str, Collection[str]]]

    def __init__(self, model: Model, method: Method | None, gpu: Gpu, options: Options) -> None:
        for name, valid in {"dtype": _DTYPES, **self.CHOICES}.items():
            value = getattr(options, name)
            if value not in valid and value != getattr(Options(), name):
                raise unknown(flag_of(name), value, valid)
        self.model, self.method, self.gpu, self.options = model, method, gpu, options
        self.notes: list[str] = []
        self.refusal: str | None = None  # why the host will not start
        self.dtype = _DTYPES[options.dtype]
        if self.dtype == "auto":
            self.dtype = self._automatic_dtype()
        self.online = self._online()

    @staticmethod
    @abstractmethod
    def read_line(words: Sequence[str], environ: Mapping[str, str]) -> Line:
        """What the host makes of the arguments that follow its program."""

    @staticmethod
    @abstractmethod
    def variables(options: Options) -> dict[str, str]:
        """Those of the options that the host takes from the environment."""

    @abstractmethod
    def launch(self) -> Launch:
        """What holds for every layer."""

    @abstractmethod
    def attention(self) -> Attention:
        """The attention of the model's MLA layers."""

    @abstractmethod
    def obstacles(self, attention: Attention | None, draft: bool) -> tuple[Obstacle, ...]:
        """What rules fusions out in a layer."""

    @abstractmethod
    def projection(self, module: Module, scheme: Scheme) -> Projection:
        """The GEMM that the host picks for a linear layer, and what it accepts."""

    @abstractmethod
    def command(self, model: str) -> list[str]:
        """The words that serve `model`. Call it after every `scheme`."""

    @abstractmethod
    def _automatic_dtype(self) -> str: ...

    @abstractmethod
    def block_fp8_experts(self, backend: str) -> Projection:
        """Routed experts in block FP8 on this MoE back end, as the adapter describes them."""

    @abstractmethod
    def tiles_int4_experts(self, width: int) -> bool:
        """Whether INT4 experts that are this wide on a rank end up in Marlin's tiles, unpadded."""

    @abstractmethod
    def mxfp4_experts(self, width: int) -> Projection | None:
        """DeepSeek-V4's experts of this width, if they end up in a layout that we read."""

    def fuses_shared_expert(self) -> bool:
        """Whether the shared expert becomes one more of the routed ones."""
        return False

    def is_windowed(self) -> bool:
        """Whether the adapter describes the model's layers as DeepSeek-V4's."""
        return False

    def completed(self, layer: Layer, attention: Attention | None) -> Layer:
        """`layer`, with what only this host adds to it."""
        return layer

    def scheme(self, module: Module, draft: bool) -> Scheme:
        """A module's scheme after online quantisation."""
        if self.method:
            return self.method.scheme(module)
        online = self.online or Online(None, None)
        return (online.experts if module.is_experts else online.linear) or Scheme()

    def _online(self) -> Online | None:
        """What --quantization asks for, unless it only names the checkpoint's own method."""
        name = self.options.quantization
        if name in ("", "unquant") or (self.method and _stem(name) == _stem(self.method.name)):
            return None
        if name not in self.ONLINE:
            found = f"is quantised with {self.method.name}" if self.method else "is not quantised"
            raise InputError(
                f"--quantization {name}: the checkpoint {found}; "
                f"to quantise while loading, use one of {', '.join(self.ONLINE)}"
            )
        return self.ONLINE[name]


def _stem(method: str) -> str:
    """The format, of which the hosts have several names."""
    stems = {name: name for name in ("modelopt", "awq", "gptq")} | {"inc": "auto-round"}
    found = (stem for word, stem in stems.items() if word in method.split("_"))
    return next(found, method.removeprefix("deepseek_v4_"))


def by_token_if(possible: bool, scheme: Scheme) -> Scheme:
    """Settle a dynamic scale whose granularity the checkpoint leaves to the host."""
    return replace(scheme, inputs=Quant.FP8_TOKEN) if scheme.open_scale and possible else scheme


def arguments(options: Options, flags: Mapping[str, str | None]) -> list[str]:
    """The options that are set, as arguments. `flags` renames some, or with None drops them."""
    words = []
    for option in FLAGS:
        value, flag = getattr(options, option.name), flags.get(option.name, flag_of(option.name))
        if flag and value != option.default:
            text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            words += flag.split() if value is True else [flag, text]
    return words
