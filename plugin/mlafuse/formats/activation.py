"""How a projection's input is quantised, down to the last bit of its scales."""

import functools
from dataclasses import dataclass, replace
from enum import StrEnum

from mlafuse.errors import InputError, unknown

# Hopper's default block GEMM in vLLM changes kernel, and with it quantiser, at this many tokens.
SWAP_AB_TOKENS = 32
# The rows of a tile of swizzled scales.
SWIZZLE_ROWS = 128


class Quant(StrEnum):
    """The activation that a checkpoint gives a projection."""

    NONE = "none"
    FP8_STATIC = "fp8-static"
    FP8_TENSOR = "fp8-tensor"
    FP8_TOKEN = "fp8-token"
    FP8_GROUP128 = "fp8-group128"
    FP8_GROUP64 = "fp8-group64"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    OTHER = "other"

    @property
    def group_size(self) -> int | None:
        """Values that share a scale, for the FP8 group formats."""
        return {Quant.FP8_GROUP128: 128, Quant.FP8_GROUP64: 64}.get(self)

    @property
    def block_size(self) -> int | None:
        """Values that share a scale of one byte, for the microscaling formats."""
        return {Quant.MXFP8: 32, Quant.MXFP4: 32, Quant.NVFP4: 16}.get(self)

    @property
    def span(self) -> int | None:
        """Values that share a scale, unless a whole row or more does."""
        return self.group_size or self.block_size

    @property
    def is_fp4(self) -> bool:
        """Whether two values share a byte."""
        return self in (Quant.MXFP4, Quant.NVFP4)

    @property
    def is_fp8(self) -> bool:
        """Whether this is FP8 with ordinary, not microscaling, scales."""
        return self.startswith("fp8-")


# The FP8 group formats, by their group size.
GROUP_QUANTS = {size: quant for quant in Quant if (size := quant.group_size)}


class ScaleLayout(StrEnum):
    """Where the scales of M tokens and G groups lie in memory."""

    ROW = "row"  # float32 [M, G], strides (G, 1); bytes for microscaling
    COLUMN = "column"  # float32 [M, G], strides (1, M)
    TMA = "tma"  # float32 [M, G], strides (1, M rounded up to 4)
    PACKED = "packed"  # int32 [M, ceil(G / 4)], four UE8M0 exponents each, strides as TMA
    # Bytes [M rounded up to 128, G rounded up to 4], padded with zeros, in tiles of 128 by 4. In a
    # tile, the four scales of row r start at byte 16 (r % 32) + 4 (r // 32).
    SWIZZLED = "swizzled"


class Rule(StrEnum):
    """A quantiser's arithmetic. `a` is the largest magnitude, `F` the FP8 limit, `s` the scale.

    `~` is the GPU's approximate reciprocal, which a host's fast-math kernel divides with. The
    reference takes the exact one, so it may differ in a last bit.
    """

    GROUP = "group"  # s = max(a, 1e-10) / F; x * (1 / s)
    FLOORED = "floored"  # s = max(a / F, 1 / (512 F)); x / s
    RECIPROCAL = "reciprocal"  # s as FLOORED, or given; x * (1 / s)
    MULTIPLIER = "multiplier"  # m = F * ~max(a, 1e-10); s = ~m; x * m
    FAST_GROUP = "fast_group"  # a = max(a, 1e-10); s = a * (1 / F); x * (F * ~a)
    FAST_TOKEN = "fast_token"  # s = a * (1 / F); x * ~s


_DEFAULT_RULES = {
    Quant.FP8_STATIC: Rule.RECIPROCAL,
    Quant.FP8_TOKEN: Rule.FLOORED,
    Quant.FP8_GROUP128: Rule.GROUP,
    Quant.FP8_GROUP64: Rule.GROUP,
}


@dataclass(frozen=True)
class Activation:
    """The exact form in which a GEMM takes quantised input.

    `rule` defaults to that of vLLM's CUDA quantiser for `quant`. With `ue8m0`, scales are rounded
    up to powers of two. With `swap_ab`, batches under SWAP_AB_TOKENS take Rule.MULTIPLIER and
    unrounded scales instead. A microscaling format has one arithmetic, and only a layout to choose.
    """

    quant: Quant
    layout: ScaleLayout = ScaleLayout.ROW
    ue8m0: bool = False
    rule: Rule | None = None
    swap_ab: bool = False

    def __post_init__(self) -> None:
        if self.rule is None:
            object.__setattr__(self, "rule", _DEFAULT_RULES.get(self.quant))
        options = self.ue8m0 or self.swap_ab
        if self.quant.block_size:
            if options or self.rule or self.layout not in (ScaleLayout.ROW, ScaleLayout.SWIZZLED):
                raise InputError(f"format: {self.quant} takes no option but row or swizzled")
        elif self.layout == ScaleLayout.SWIZZLED:
            raise InputError(f"format: only microscaling formats are swizzled, not {self.quant}")
        elif not self.quant.group_size and (self.layout != ScaleLayout.ROW or options):
            raise InputError(f"format: {self.quant} has no groups, so it takes no scale options")
        if self.layout == ScaleLayout.PACKED and (not self.ue8m0 or self.swap_ab):
            raise InputError("format: packed scales hold exponents, so they need ue8m0 throughout")
        if self.ue8m0 and self.rule == Rule.MULTIPLIER:
            raise InputError(f"format: the {self.rule} rule has no ue8m0 variant")
        if self.quant == Quant.FP8_STATIC and self.rule != Rule.RECIPROCAL:
            raise InputError(f"format: a static scale takes the reciprocal rule, not {self.rule}")

    def __str__(self) -> str:
        """The name that `parse` reads, such as fp8-group128:tma:ue8m0."""
        options = {
            self.layout: self.layout != ScaleLayout.ROW,
            "ue8m0": self.ue8m0,
            str(self.rule): self.rule != _DEFAULT_RULES.get(self.quant),
            "swap_ab": self.swap_ab,
        }
        return ":".join([self.quant, *(name for name, present in options.items() if present)])

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Activation":
        """Read a Quant's name, then options, separated by colons."""
        name, *options = text.split(":")
        if name not in list(Quant):
            raise unknown("format", name, Quant)
        valid = [*ScaleLayout, *Rule, "ue8m0", "swap_ab"]
        for option in options:
            if option not in valid:
                raise unknown("format option", option, valid)
        for noun, kind in ("layout", ScaleLayout), ("rule", Rule):
            if len(named := [option for option in options if option in list(kind)]) > 1:
                raise InputError(f"format: expected one {noun}, got {' and '.join(named)}")
        return Activation(
            Quant(name),
            layout=next((member for member in ScaleLayout if member in options), ScaleLayout.ROW),
            ue8m0="ue8m0" in options,
            rule=next((member for member in Rule if member in options), None),
            swap_ab="swap_ab" in options,
        )

    def for_tokens(self, tokens: int) -> "Activation":
        """The form that a batch of this size takes."""
        if self.swap_ab and tokens < SWAP_AB_TOKENS:
            return replace(self, ue8m0=False, rule=Rule.MULTIPLIER, swap_ab=False)
        return self
