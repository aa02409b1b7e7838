"""FlashAttention-3, which has a page table with a row for each request."""

from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend as Host
from torch import Tensor

from mlafuse.hosts.sglang.backends import staging
from mlafuse.hosts.sglang.naming import named_as_host


@named_as_host
class Fused(Host, staging.Staged):
    """The host's back end, reading an FP8 pool through the staging buffer."""

    def live_pages(self) -> tuple[Tensor, Tensor, int]:
        metadata = self.forward_metadata
        return metadata.page_table, metadata.cu_seqlens_k, self.page_size
