"""FlashInfer, which lists the slots of all requests one after another."""

from sglang.srt.layers.attention.flashinfer_mla_backend import DecodeMetadata, PrefillMetadata
from sglang.srt.layers.attention.flashinfer_mla_backend import FlashInferMLAAttnBackend as Host
from torch import Tensor

from mlafuse.hosts.sglang.backends import staging
from mlafuse.hosts.sglang.naming import named_as_host


@named_as_host
class Fused(Host, staging.Staged):
    """The host's back end, reading an FP8 pool through the staging buffer."""

    def live_pages(self) -> tuple[Tensor, Tensor, int] | None:
        metadata = self.forward_metadata
        if isinstance(metadata, DecodeMetadata):
            wrapper = metadata.decode_wrapper
        elif isinstance(metadata, PrefillMetadata):
            wrapper = metadata.prefill_wrapper
        else:
            return None
        # A graph's replay refreshes the back end's running sum, but not the wrapper's.
        starts = self.kv_indptr if wrapper._use_cuda_graph else wrapper._kv_indptr_buf
        requests = len(wrapper._kv_indptr_buf) - 1
        return wrapper._kv_indices_buf[None], starts[: requests + 1 : requests], 1
