"""Makes every MLA back end read the cache as the pool holds it: unscaled.

SGLang's MLA pools ignore a checkpoint's `k_scale`, but `flashmla`, `trtllm_mla` and the sparse
`trtllm` and `aiter` kernels multiply keys by it. `triton` and `aiter` divide by it in only some of
their stores. All take it from the attention layer, so with a scale of 1 there all agree.
"""

import copy
import logging
from typing import Any

import torch

from mlafuse.errors import StartupError

_SCALES = ("k_scale", "v_scale")
# A pool of any other dtype has a quantiser of its own, which may use the scales.
_UNSCALED = (
    *(torch.bfloat16, torch.float16),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2),
)


def hold_at_one(runner: Any, log: logging.Logger) -> None:
    """From now on the runner's MLA layers show scales of 1, whatever a weight update brings.

    Raises StartupError if a layer has another scale and cannot be made to.
    """
    scaled = 0
    try:
        layers = [
            child
            for module in runner.model.modules()
            if hasattr(module, "kv_lora_rank")
            for child in module.children()
            if getattr(child, "k_scale", None) is not None
        ]
        scaled = sum(map(_is_scaled, layers))
        if layers and runner.token_to_kv_pool.dtype in _UNSCALED:
            for layer in layers:
                _hold(layer, runner.token_to_kv_pool.device)
            if scaled:
                log.info("mlafuse ignores k_scale in %d layers: the cache is unscaled", scaled)
    except Exception as error:  # Another version can differ in any way.
        reason = (
            f"SGLang would scale keys that it stores unscaled, and k_scale is not held: {error}"
        )
        if scaled:
            raise StartupError(f"mlafuse: this checkpoint has a k_scale. {reason}") from error
        log.warning("mlafuse: do not load a k_scale other than 1. %s", reason)


def _is_scaled(layer: Any) -> bool:
    """A scale that the checkpoint lacks is -1, until SGLang settles it at 1."""
    scales = (getattr(layer, name, None) for name in _SCALES)
    return any(abs(float(scale)) != 1 for scale in scales if scale is not None)


def _hold(layer: Any, device: Any) -> None:
    """Attributes of the instance hide the parameters, which loaders still find by name and fill."""
    one, own = torch.ones((), dtype=torch.float32, device=device), vars(layer)

    def hide() -> None:
        own.update(dict.fromkeys(_SCALES, one.fill_(1)), k_scale_float=1.0, v_scale_float=1.0)

    def settle(same_layer: Any) -> None:
        for name in _SCALES:
            own.pop(name, None)
        try:
            host.process_weights_after_loading(same_layer)
        finally:
            hide()

    if (host := layer.quant_method) is not None:
        layer.quant_method = copy.copy(host)
        layer.quant_method.process_weights_after_loading = settle
    hide()
