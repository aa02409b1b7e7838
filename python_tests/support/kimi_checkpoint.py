"""A rank of Kimi-K2.5 with three layers: a dense one, and two with all their INT4 experts."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

import stored_experts
from models import VOCABULARY, write_checkpoint
from nudging import nudge
from whole_step.ranks import RANKS

LAYERS, MOE_LAYERS = 3, 2
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_PLAIN, _EXPERTS = "model.safetensors", "experts.safetensors"


def write(folder, **changes):
    """Make `folder` the model. Its weights keep activations and logits near unit size."""
    sizes = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    config = RANKS["kimi-k2.5"].config() | sizes | changes
    # This leaves out the experts, and gives the routers no rows.
    write_checkpoint(folder, "deepseek", "bf16", LAYERS, **config | {"n_routed_experts": 0})
    plain = {name: it for name, it in load_file(folder / _PLAIN).items() if it.numel()}
    generator, experts = torch.Generator().manual_seed(1), {}
    for layer in range(LAYERS - MOE_LAYERS, LAYERS):
        block = _block(config, generator, with_minus_eight=layer == LAYERS - 1)
        experts |= {f"model.layers.{layer}.mlp.{name}": tensor for name, tensor in block}
    save_file({name: tensor.clone() for name, tensor in plain.items()}, folder / _PLAIN)
    save_file(experts, folder / _EXPERTS)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_nudged(model, folder):
    """Make `folder` the same model with a nudged embedding."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    (folder / _EXPERTS).symlink_to(model / _EXPERTS)
    plain = {name: tensor.clone() for name, tensor in load_file(model / _PLAIN).items()}
    nudge(plain["model.embed_tokens.weight"])
    save_file(plain, folder / _PLAIN)
    return folder


def _block(config, generator, *, with_minus_eight):
    """Humming recodes a layer's weights unless one of them is -8, so one layer has that."""
    hidden = config["hidden_size"]
    router = torch.randn(config["n_routed_experts"], hidden, generator=generator) * hidden**-0.5
    yield "gate.weight", router.bfloat16()
    yield "gate.e_score_correction_bias", stored_experts.router_bias(config, generator)
    for name, pairs, scales in stored_experts.matrices(
        config, generator, names=_PROJECTIONS, scale_dtype=torch.bfloat16
    ):
        if with_minus_eight:
            pairs[:, ::8] &= 0xF0
        yield f"{name}.weight_packed", pairs.view(torch.int32)
        yield f"{name}.weight_scale", scales
        yield f"{name}.weight_shape", torch.tensor([len(pairs), 2 * pairs.shape[1]]).int()
