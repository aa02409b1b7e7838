"""Whether a fused path's results are the host's, up to rounding.

Both round at each step, but not at the same places, and a value that lies near the middle of two
FP8 or FP4 codes may go either way. So two things are measured. The error of each token, and of each
head, catches whatever is misplaced, left out or added. The gain over all tokens, in which rounding
cancels, catches a wrong scale that is smaller than that noise.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mlafuse.formats import Quant

# The relative error allowed after 16-bit, FP8 and FP4 steps. Rounding once to these is off by 0.2%,
# 2.7% and 11% (RMS), and each side of a comparison rounds up to three times.
_SIXTEEN_BITS, _FP8, _FP4 = 0.03, 0.15, 0.4
_GAIN_SHARE = 0.2  # of that error
_GAIN_TOKENS = 8  # the fewest whose median no single rounding can move


def tolerance(quants: Iterable[Quant], fp8_cache: bool = False) -> float:
    """The error allowed after linear layers whose inputs are in `quants`, and perhaps a store."""
    quantised = [quant for quant in quants if quant != Quant.NONE]
    if any(quant.is_fp4 for quant in quantised):
        return _FP4
    return _FP8 if quantised or fp8_cache else _SIXTEEN_BITS


def disagreement(
    fused: Mapping[str, Tensor], host: Mapping[str, Tensor], allowed: float
) -> str | None:
    """How the first unlike result differs. Results are [tokens, ...] or [tokens, heads, :]."""
    for name in sorted(fused.keys() ^ host.keys()):
        return f"it makes no {name}" if name in host else f"the host makes no {name}"
    for name, want in host.items():
        if fault := _fault(fused[name], want, allowed):
            return f"its {name} {fault}"
    return None


def _fault(got: Tensor, want: Tensor, allowed: float) -> str | None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype} {list(got.shape)}, and the host's {want.dtype} {list(want.shape)}"
    if not want.is_floating_point():
        return None if torch.equal(got, want) else "differs from the host's"
    if not want.numel():
        return None
    got, want, difference, comparable = _widened(got, want)
    by_token = [tensor.reshape(len(want), -1).norm(dim=1) for tensor in (difference, want, got)]
    errors = [_worst(*by_token[:2])]
    if want.dim() == 3:
        errors.append(_worst(difference.norm(dim=(0, 2)), want.norm(dim=(0, 2))))
    live = by_token[1] > 0
    gains = torch.where(live, by_token[2] / by_token[1], torch.nan)
    figures = torch.stack([torch.stack(errors).max(), gains.nanmedian(), live.sum(), comparable])
    error, gain, tokens, has_finite = figures.tolist()
    if not has_finite:
        return "cannot be judged, as the host's own is not finite"
    if not error <= allowed:
        return f"is off by {error:.1%} of the host's" if error == error else "is not finite"
    if tokens >= _GAIN_TOKENS and abs(gain - 1) > _GAIN_SHARE * allowed:
        return f"is {gain:.3f} times the host's"
    return None


def _widened(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both in float32, the size of their difference, and whether anything can be compared.

    Where a host's cast overflows to NaN, ours saturates, so those values are left out. Near zero a
    format has a fixed step, which no relative bound covers, so one such step is free.
    """
    limits = torch.finfo(want.dtype)
    got, want = got.float(), want.float()
    finite = want.isfinite()
    got, want = got.where(finite, 0), want.where(finite, 0)
    difference = (got - want).abs_().sub_(limits.smallest_normal * limits.eps).clamp_(min=0)
    return got, want, difference, finite.any()


def _worst(errors: Tensor, sizes: Tensor) -> Tensor:
    """The largest error over its row's size. A row that happens to be small counts as typical."""
    typical = sizes.sum() / (sizes > 0).sum().clamp(min=1)
    return (errors / sizes.maximum(typical).clamp(min=torch.finfo().tiny)).max()
