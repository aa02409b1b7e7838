"""A worker that lets vLLM's CUDA wheel serve on the CPU, by standing in for two CPU kernels."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from mlafuse.formats import projections

projections.ARCHITECTURE = "cpu"  # so that small batches take the reference of that op too

_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
_LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


def _decode(out, query, cache, scale, tables, lengths):
    for request, length in enumerate(lengths.tolist()):
        rows = cache[tables[request].long()].flatten(0, 1)[:length].float()
        weights = torch.softmax(query[request].float() @ rows.T * scale, -1)
        out[request] = weights @ rows[:, : out.shape[-1]]


_cpu_ops.mla_decode_kvcache_cpu = _decode


class Worker(CPUWorker):
    pass
