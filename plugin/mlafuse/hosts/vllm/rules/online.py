"""vLLM's online quantisation."""

import json
import re
from collections.abc import Iterable

from mlafuse.hosts.prediction import Online
from mlafuse.model.checkpoint import Module, schemes

ONLINE = {
    "fp8": Online(schemes.DYNAMIC, schemes.DYNAMIC),
    "fp8_per_tensor": Online(schemes.DYNAMIC, schemes.DYNAMIC),
    "fp8_per_block": Online(schemes.block_scheme(), schemes.block_scheme()),
    "fp8_per_channel": Online(schemes.PER_TOKEN, schemes.PER_TOKEN),
    "mxfp8": Online(schemes.MXFP8, schemes.MXFP8),
    "mxfp4": Online(schemes.MXFP4, schemes.MXFP4),
    "mxfp4_hadamard32": Online(schemes.UNKNOWN, None),  # The input is rotated first.
    "nvfp4_weight_only": Online(schemes.WEIGHT_ONLY, None),
    "nvfp4_per_token": Online(None, schemes.NVFP4),
    "int8_per_channel_weight_only": Online(None, schemes.WEIGHT_ONLY),
    "experts_int8": Online(None, schemes.WEIGHT_ONLY),
    "lut_b_moe": Online(None, schemes.UNKNOWN),
}
CHECKPOINT_METHODS = (
    *("auto_awq", "auto_gptq", "awq", "awq_marlin", "compressed-tensors", "deepseek_v4_fp8"),
    *("fbgemm_fp8", "gpt_oss_mxfp4", "gptq", "gptq_marlin", "humming", "inc", "modelopt"),
    *("modelopt_fp4", "modelopt_int8", "modelopt_mixed", "modelopt_mxfp8", "moe_wna16", "quark"),
    *("torchao", "w4afp8"),
)


def targets_config(name: str, modules: Iterable[Module], layers: int) -> str:
    """A --quantization-config that applies `name` to `modules` alone.

    vLLM refuses a --quantization that differs from a checkpoint's method, but takes this.
    """
    indices: dict[str, list[str]] = {}
    for module in modules:
        index, *names = re.findall(r"\.(\d+\..*)", module.path)[0].split(".")
        indices.setdefault(r"\.".join(names), []).append(index)
    targets = {}
    for tail, some in indices.items():
        which = r"\d+" if len(some) == layers else f"({'|'.join(some)})"
        targets[rf"re:.*layers\.{which}\.{tail}$"] = "fp8_per_tensor" if name == "fp8" else name
    return json.dumps({"targets": targets})
