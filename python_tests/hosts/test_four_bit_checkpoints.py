"""The hosts, posing as Hopper, load every parameter from the GPU tests' 4-bit checkpoints."""

from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest
import torch
from safetensors.torch import load_file

import kimi_checkpoint
import posing
import v4_checkpoint

NARROW = {
    "hidden_size": 256,
    "q_lora_rank": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "vocab_size": 256,
}
# Neither checkpoint has these, nor does a published one.
OPTIONAL = ("q_scale", "k_scale", "v_scale", "_zero_point", "_g_idx", "_g_idx_sort_indices")
_MARK = 0x7B


def left_unloaded(model, load):
    """The parameters of which `load` did not write all, but for the sinks of heads that pad."""
    parameters = {name: it for name, it in model.named_parameters() if not name.endswith(OPTIONAL)}
    for parameter in parameters.values():
        parameter.data.view(torch.uint8).fill_(_MARK)
    load()
    wanted = {
        name: it[:16] if name.endswith("attn_sink") else it for name, it in parameters.items()
    }
    return [name for name, it in wanted.items() if (it.view(torch.uint8) == _MARK).all(-1).any()]


def load_in_vllm(folder):
    posing.pose_as_cuda(90)
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    from hosts.vllm.test_four_bit_engines_gpu import engine_arguments

    def load(config, model_config):
        with posing.building(config, "cpu"):
            model = initialize_model(config, model_config=model_config)
            loader = get_model_loader(config.load_config)
            return left_unloaded(model, lambda: loader.load_weights(model, model_config))

    init_workspace_manager(torch.device("cpu"))
    patch.multiple(torch.cuda, Stream=DEFAULT, Event=DEFAULT, current_device=lambda: "cpu").start()
    patch("torch.accelerator.current_device_index", return_value=0).start()
    written = kimi_checkpoint.write(Path(folder, "kimi"), **NARROW)
    kimi = posing.engine_config(written, **engine_arguments("kimi", "stock"))
    written = v4_checkpoint.write(Path(folder, "v4"), **NARROW, o_lora_rank=128)
    v4 = posing.engine_config(written, **engine_arguments("v4-mtp", "stock"))
    draft = v4.speculative_config.draft_model_config
    return [load(kimi, kimi.model_config), load(v4, v4.model_config), load(v4, draft)]


@pytest.mark.vllm
def test_vllm(tmp_path):
    assert posing.run_in_subprocess(load_in_vllm, tmp_path) == [[], [], []]


def load_in_sglang(folder):
    import sglang_posing

    sglang_posing.pose_as("sm90")
    sglang_posing.start()
    patch("torch.cuda.set_device").start()
    written = kimi_checkpoint.write(Path(folder, "kimi"), **NARROW)
    nudged = kimi_checkpoint.write_nudged(written, Path(folder, "nudged"))
    tensors = [item for file in nudged.glob("*.safetensors") for item in load_file(file).items()]
    _, model = sglang_posing.build(nudged)
    unloaded = left_unloaded(model, lambda: model.load_weights(tensors))
    embedding = load_file(written / "model.safetensors")["model.embed_tokens.weight"]
    return unloaded, float((model.model.embed_tokens.weight != embedding).float().mean())


@pytest.mark.sglang
def test_sglang(tmp_path):
    unloaded, share_nudged = posing.run_in_subprocess(load_in_sglang, tmp_path)
    assert unloaded == []
    assert share_nudged == pytest.approx(1 / 6, abs=0.01)
