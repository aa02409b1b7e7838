"""vLLM's online quantisation."""

import json
import re
from collections.abc import Iterable

from mlafuse.hosts.prediction import Online
from mlafuse.model.checkpoint import Module, Scheme, schemes
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.fields import Field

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
    "online": Online(None, None),  # It leaves all to --quantization-config.
}
CHECKPOINT_METHODS = (
    *("auto_awq", "auto_gptq", "awq", "awq_marlin", "compressed-tensors", "deepseek_v4_fp8"),
    *("fbgemm_fp8", "gpt_oss_mxfp4", "gptq", "gptq_marlin", "humming", "inc", "modelopt"),
    *("modelopt_fp4", "modelopt_int8", "modelopt_mixed", "modelopt_mxfp8", "moe_wna16", "quark"),
    *("inkling2", "torchao", "w4afp8"),
)


class Configured:
    """What --quantization-config does to 16-bit weights, where it uses the names above."""

    def __init__(self, text: str) -> None:
        self._config = config = Field("--quantization-config", "", json.loads(text or "{}"))
        targets, ignore, style = config["targets"], config["ignore"], Style.REGEX | Style.GLOB
        self._targets = Patterns(targets, targets.members(), style)
        self._ignore = Patterns(ignore, ignore.names(), style)
        specs = config["linear"].value, config["moe"].value, *targets.members().values()
        self.unfollowed = any(spec and str(spec) not in ONLINE for spec in specs)

    def scheme(self, module: Module, otherwise: Scheme) -> Scheme:
        """The module's scheme, if the config has a say in it."""
        names = [name for leaf in (module.built, *module.parts) for name in module.spellings(leaf)]
        if self._ignore.first(names):
            return schemes.PLAIN
        target, kind = self._targets.first(names), "moe" if module.is_experts else "linear"
        spec = self._config["targets"][target] if target else self._config[kind]
        if not spec:
            return otherwise
        online = ONLINE.get(str(spec.value), Online(schemes.UNKNOWN, schemes.UNKNOWN))
        return (online.experts if module.is_experts else online.linear) or otherwise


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
