"""One rank's MLA layer with random weights, as the arguments of `decode_prologue`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.formats.projections import BLOCK
from tensors import random

LATENT, ROPE, POSITIONS = 512, 64, 4096
FP8 = torch.float8_e4m3fn


class Widths(NamedTuple):
    """What differs between the models."""

    hidden: int
    q_latent: int
    nope: int


DEEPSEEK, GLM_5, GLM_FLASH = (
    Widths(7168, 1536, 128),
    Widths(6144, 2048, 192),
    Widths(2048, 768, 192),
)


def projection(rows: int, width: int, form: str, device: Any) -> tuple[Tensor, Tensor | None, str]:
    """Weights that roughly keep the size of their input, with scales that differ."""
    quant = Activation.parse(form).quant
    if quant == Quant.NONE:
        return random(device, rows, width, spread=width**-0.5), None, form
    size = (-(-rows // BLOCK), width // BLOCK) if quant.group_size else (rows, 1)
    scales = (torch.rand(size, device=device) + 0.5) * width**-0.5 / 64
    return random(device, rows, width, spread=64).to(FP8), scales, form


def layer(widths: Widths, heads: int, forms: tuple[str, str], device: Any) -> dict[str, Any]:
    """The arguments that are weights."""
    hidden, q_latent, nope = widths
    norms = {"input_norm": hidden, "q_norm": q_latent, "kv_norm": LATENT}
    return {
        **{name: (random(device, size, spread=0.3, mean=1), 1e-6) for name, size in norms.items()},
        "a_proj": projection(q_latent + LATENT + ROPE, hidden, forms[0], device),
        "q_b_proj": projection(heads * (nope + ROPE), q_latent, forms[1], device),
        # The hosts keep W_UV between the heads.
        "w_uk": random(device, heads, 2 * nope, LATENT, spread=nope**-0.5)[:, :nope],
        "cos_sin": random(device, POSITIONS, ROPE),
    }
