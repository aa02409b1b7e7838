"""TensorRT-LLM's MLA kernels: decode and verify from a query that is whole and FP8 already."""

from typing import Any

from sglang.srt.layers.attention.trtllm_mla_backend import TRTLLMMLABackend as Host
from torch import Tensor

from mlafuse.hosts.sglang.naming import named_as_host

__all__ = ["Fused", "Host"]


@named_as_host
class Fused(Host):
    """The host's back end. It has a step that stores the keys and returns the FP8 query, and then
    neither rotates nor stores again. Given our query, that step has nothing left to do."""

    _host_has_the_step: bool

    def added_state(self, staging: Tensor | None) -> dict[str, Any]:
        """What our `__init__` would set, for an object that the host has built."""
        has_the_step = self._fused_set_kv_concat_q_fp8
        return {"_host_has_the_step": has_the_step, "_fused_set_kv_concat_q_fp8": True}

    def _set_kv_and_concat_q_fp8_fused(self, *, q: Tensor, **others: Any) -> Tensor | None:
        if q.element_size() == 1:
            return q
        if not self._host_has_the_step:
            return None
        return super()._set_kv_and_concat_q_fp8_fused(q=q, **others)

    def forward_decode(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward_decode(q, *args, **_through_the_step(q, kwargs))

    def forward_extend(self, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward_extend(q, *args, **_through_the_step(q, kwargs))


def _through_the_step(q: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    ours = q.element_size() == 1 and options.get("k_rope") is not None
    return options | {"save_kv_cache": True, "q_rope": options["k_rope"]} if ours else options
