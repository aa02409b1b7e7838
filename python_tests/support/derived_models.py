"""Checkpoints that are made from another one."""

import json

import torch
from safetensors.torch import load_file, save_file

_ADAPTED = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj")
_RANK = 8


def _write(folder, name, config, weights, tensors):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(config))
    save_file(tensors, folder / weights)
    return folder


def in_kimis_wrapper(model):
    """Kimi-K2.5 with `model` as its language model, and no weights for its vision tower."""
    text = json.loads((model / "config.json").read_text())
    vision = dict.fromkeys(("vt_hidden_size", "vt_intermediate_size", "mm_hidden_size"), 64)
    vision |= {"vt_num_attention_heads": 2, "vt_num_hidden_layers": 1}
    config = {key: text[key] for key in ("dtype", "quantization_config") if key in text}
    config |= {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    config |= {"text_config": text}
    config |= {"vision_config": vision | {"text_hidden_size": text["hidden_size"]}}
    tensors = load_file(model / "model.safetensors")
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    folder = model.with_name(f"{model.name}-kimi")
    return _write(folder, "config.json", config, "model.safetensors", tensors)


def lora_of(model):
    """An adapter of every projection in attention, large enough to change the answers."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in load_file(model / "model.safetensors").items():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and module.endswith(_ADAPTED):
            rows, columns = weight.shape
            down = torch.randn(_RANK, columns, generator=generator) * columns**-0.5
            up = torch.randn(rows, _RANK, generator=generator) * 0.2
            for part, matrix in ("A", down), ("B", up):
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = matrix.bfloat16()
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": _ADAPTED}
    folder = model.with_name(f"{model.name}-lora")
    return _write(folder, "adapter_config.json", config, "adapter_model.safetensors", tensors)
