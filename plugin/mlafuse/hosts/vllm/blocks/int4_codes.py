"""Keeps the codes of INT4 experts as the checkpoint has them, which is how our op reads them.

Humming recodes a matrix to sign and magnitude if none of its weights is -8. That would shut out a
checkpoint that was trained on -7 to 7, and let an update of the weights change their layout under
our hook. Humming multiplies either form. A setting for this in vLLM would retire the patch.
"""

from functools import partial
from typing import Any

from vllm import envs
from vllm.model_executor.layers.quantization.utils.humming import moe as humming_moe

from mlafuse.formats import moe
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.vllm.blocks.describe_experts import is_tiled_int4
from mlafuse.hosts.vllm.platform import current_gpu
from mlafuse.prove.edits import Edits


def _without_recoding(original: Function) -> Function:
    def convert(layer: Any, *, weight_schema: Any, **given: Any) -> Any:
        with Edits() as edits:
            can_fuse = current_gpu().architecture == moe.ARCHITECTURE and is_tiled_int4(layer)
            if can_fuse and not envs.VLLM_HUMMING_INPUT_QUANT_CONFIG:
                kept = partial(weight_schema.convert_humming, convert_symmetric_integer=False)
                edits.set(weight_schema, convert_humming=kept)
            return original(layer, weight_schema=weight_schema, **given)

    return convert


# To be installed before the model is loaded.
PATCH = Patch(
    humming_moe,
    "_convert_sublayer_to_humming",
    ("layer", "sublayer_name", "shape_n", "shape_k", "weight_schema"),
    _without_recoding,
)
