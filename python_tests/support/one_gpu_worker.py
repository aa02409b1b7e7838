"""A worker whose ranks share the first GPU. NCCL refuses that, so they talk through gloo."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.models.common.ops import fused_allreduce_rms_norm
from vllm.platforms import current_platform
from vllm.v1.attention.ops import shardq
from vllm.v1.worker import gpu_worker

_OFF = ("ALLREDUCE_USE_SYMM_MEM", "ALLREDUCE_USE_FLASHINFER", "USE_DIRECT_DCP_A2A")
_OFF += ("USE_DIRECT_DCP_Q_GATHER", "USE_DIRECT_DCP_KV_GATHER")
_all_gather = torch.distributed.all_gather_into_tensor
_send, _receive = torch.distributed.isend, torch.distributed.irecv
_merge = sparse_attn_indexer._merge_dcp_topk_global


def _merge_in_triton(*arguments, **options):
    """vLLM's kernels for ROCm run here too, and need no CuTe DSL."""
    with patch.object(current_platform, "is_rocm", return_value=True):
        return _merge(*arguments, **options)


def _gather_bytes(output, values, *arguments, **options):
    """Gloo knows no FP8."""
    if values.element_size() == 1:
        output, values = output.view(torch.uint8), values.view(torch.uint8)
    return _all_gather(output, values, *arguments, **options)


def _send_from_the_cpu(values, **options):
    """Gloo sends nothing from a GPU."""
    return _send(values.cpu(), **options)


def _receive_on_the_cpu(values, **options):
    handle = _receive(staged := torch.empty_like(values, device="cpu"), **options)
    handle.wait()
    values.copy_(staged)
    return SimpleNamespace(wait=lambda: True, is_completed=lambda: True)


class Worker(gpu_worker.Worker):
    def init_device(self):
        os.environ.update({f"VLLM_{name}": "0" for name in _OFF})
        # Chunks of a long prompt are split between the ranks, and short batches are not.
        os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_RESIDUAL_SP_MIN_TOKENS="128")
        fused_allreduce_rms_norm.flashinfer_trtllm_fused_allreduce_norm = None
        shardq.direct_cp_enabled = lambda *_: False
        torch.distributed.all_gather_into_tensor = _gather_bytes
        torch.distributed.isend, torch.distributed.irecv = _send_from_the_cpu, _receive_on_the_cpu
        sparse_attn_indexer._merge_dcp_topk_global = _merge_in_triton
        self.local_rank, current_platform.dist_backend = 0, "gloo"
        super().init_device()
