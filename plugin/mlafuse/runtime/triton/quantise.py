"""FP8 and FP4 encoding and the scale rules, as in csrc/common."""

import triton
import triton.language as tl

from mlafuse.runtime.quantiser import LARGEST_MAGNITUDE, Arithmetic
from mlafuse.runtime.structs import QuantiserParams

_LARGEST = tl.constexpr(LARGEST_MAGNITUDE)
_DIVIDE = tl.constexpr(Arithmetic.DIVIDE.value)
_MULTIPLIER = tl.constexpr(Arithmetic.MULTIPLIER.value)
_FAST_RECIPROCAL = tl.constexpr(Arithmetic.FAST_RECIPROCAL.value)
_FAST_MULTIPLIER = tl.constexpr(Arithmetic.FAST_MULTIPLIER.value)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    """A float32 as an int32."""
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    """An int32 as a float32."""
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def narrow(x: tl.tensor, T: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """A matrix as T. Left to itself, the compiler may convert one value at a time, far slower."""
    if SM and T.is_bf16():
        CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(CODE, "=r,f,f", [x], tl.bfloat16, is_pure=True, pack=2)
    else:
        return x.to(T)


@triton.jit
def widen(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """A matrix in float32, at one instruction a value."""
    if SM and x.dtype.is_bf16():
        CODE: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(CODE, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    else:
        return x.to(tl.float32)


@triton.jit
def rounded(x: tl.tensor, T: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """The float32 matrix that `x` is once it has been a T."""
    return widen(narrow(x, T, SM), SM)


@triton.jit
def fast_reciprocal(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """1 / x to within one unit in the last place: what a host's fast-math kernel divides with."""
    if SM:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        return tl.div_rn(tl.full(x.shape, 1, tl.float32), x)


@triton.jit
def reciprocal(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """1 / x, correctly rounded where both are normal."""
    guess = fast_reciprocal(x, SM)
    if SM:
        guess = tl.fma(guess, tl.fma(x, guess, -1.0) * -1.0, guess)
    return guess


@triton.jit
def _refine(guess: tl.tensor, x: tl.tensor, by: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """A guess at x / by made exact. Triton's minus would lose the sign of zero."""
    return tl.fma(tl.fma(guess, by, x * -1.0) * -1.0, inverse, guess)


@triton.jit
def to_fp8(x: tl.tensor, limit: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Bytes, rounded to nearest even and saturated.

    Triton's own cast is missing on SM80 and for e4m3fnuz, rounds twice on SM89, and is unproven on
    AMD GPUs, so there it is done in integers.
    """
    if SM >= 90 and not FNUZ:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        BIAS: tl.constexpr = 8 if FNUZ else 7
        magnitude = tl.minimum(tl.abs(x), limit)
        bits = bits_of(magnitude)
        # Adding this power of two leaves a subnormal's three bits at the bottom of the sum.
        subnormal = bits_of(magnitude + (1 << 21 - BIAS)) & 0xFF
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (127 - BIAS << 3)
        code = tl.where(bits < 128 - BIAS << 23, subnormal, normal)
        signed = code | bits_of(x) >> 24 & 0x80
        if FNUZ:  # where the pattern of -0 means NaN
            signed = tl.where(code == 0, 0, signed)
        return tl.where(x == x, signed, 0x80 if FNUZ else 0x7F).to(tl.uint8)


@triton.jit
def from_fp8(codes: tl.tensor, FNUZ: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Float32, exactly."""
    if SM >= 90 and not FNUZ:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # A code's bits, moved to the top of a float16's fields, lack only the exponent's bias.
        bits = codes.to(tl.int32)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        is_nan = bits == 0x80 if FNUZ else bits & 0x7F == 0x7F
        values = half.to(tl.float32) * (128.0 if FNUZ else 256.0)
        return float_of(tl.where(is_nan, 0x7FC00000, bits_of(values)))


@triton.jit
def _floored(q: QuantiserParams, scale: tl.tensor) -> tl.tensor:
    bits = bits_of(tl.maximum(scale, q.scale_floor))
    return float_of(tl.where(q.power_of_two != 0, (bits + 0x7FFFFF) & 0x7F800000, bits))


@triton.jit
def scale_for(q: QuantiserParams, magnitude: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """The scale for a largest magnitude, and what values are multiplied by."""
    magnitude = tl.minimum(tl.maximum(magnitude, q.magnitude_floor), _LARGEST)
    inverse_limit = reciprocal(q.fp8.limit, SM)
    if q.arithmetic >= _FAST_RECIPROCAL:
        scale = _floored(q, magnitude * inverse_limit)
        direct = q.arithmetic == _FAST_MULTIPLIER
        inverse = fast_reciprocal(tl.where(direct, magnitude, scale), SM)
        inverse *= tl.where(direct, q.fp8.limit, 1.0)
    elif q.arithmetic == _MULTIPLIER:
        inverse = fast_reciprocal(magnitude, SM) * q.fp8.limit
        scale = fast_reciprocal(inverse, SM)
    else:
        scale = _floored(
            q, _refine(magnitude * inverse_limit, magnitude, q.fp8.limit, inverse_limit)
        )
        inverse = reciprocal(scale, SM)
    return scale, inverse


@triton.jit
def encode(
    q: QuantiserParams,
    x: tl.tensor,
    scale: tl.tensor,
    inverse: tl.tensor,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """`x` over `scale`, as FP8 bytes."""
    y = x * inverse
    if q.arithmetic == _DIVIDE:
        # The clamp keeps an infinity from becoming NaN.
        y = _refine(tl.maximum(tl.minimum(y, 2 * q.fp8.limit), -2 * q.fp8.limit), x, scale, inverse)
    return to_fp8(y, q.fp8.limit, FNUZ, SM)


@triton.jit
def to_fp4(x: tl.tensor) -> tl.tensor:
    """E2M1 of a matrix, rounded to nearest even and saturated. Even columns take the low bits."""
    magnitude = tl.minimum(tl.abs(x), 6.0)
    bits = bits_of(magnitude)
    # Adding 2^22 leaves the number of halves at the bottom of the sum.
    halves = bits_of(magnitude + (1 << 22)) & 3
    normal = ((bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22) - (126 << 1)
    codes = tl.where(magnitude < 1, halves, normal) | bits_of(x) >> 28 & 8
    low, high = tl.split(tl.reshape(codes, (x.shape[0], x.shape[1] // 2, 2)))
    return (low | high << 4).to(tl.uint8)


@triton.jit
def mx_scale(magnitude: tl.tensor, FP4: tl.constexpr) -> tl.tensor:
    """A block's exponent, and what its values are multiplied by: see reference.microscale."""
    carried = (bits_of(magnitude) + (0x200000 if FP4 else 0x1FFFFF)) >> 23
    code = tl.maximum(carried - (2 if FP4 else 8), 0)
    return tl.where(magnitude == magnitude, code, 0xFF), float_of(254 - code << 23)


@triton.jit
def nvfp4_scale(magnitude: tl.tensor, global_scale: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """A block's FP8 scale, and what its values are multiplied by."""
    code = to_fp8(global_scale * (magnitude * (1 / 6)), 448.0, False, SM)
    code = tl.where(magnitude == magnitude, code, 0x7F)
    unit = from_fp8(code, False, SM) * fast_reciprocal(global_scale, SM)
    return code, tl.where(code == 0, 0.0, fast_reciprocal(unit, SM))
