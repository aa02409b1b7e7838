"""A worker that lets vLLM's CUDA wheel serve on the CPU, by standing in for its CPU kernels and for
two collectives that it lacks there."""

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu_worker import CPUWorker

import cpu_gemms  # noqa: F401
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


def _experts(_, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **__):
    local = topk_ids if expert_map is None else expert_map[topk_ids]
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in range(len(w1)):
        gate, up = (hidden_states @ w1[expert].T).chunk(2, -1)
        share = (topk_weights * (local == expert)).sum(-1, keepdim=True)
        total += share * ((torch.nn.functional.silu(gate) * up) @ w2[expert].T)
    output.copy_(total)


def _all_gatherv(self, tensors, dim, sizes):
    everyone = [None] * self.world_size
    torch.distributed.all_gather_object(everyone, tensors, self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*everyone, strict=True)]


def _reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
_cpu_ops.mla_decode_kvcache_cpu = _decode
CPUUnquantizedExperts.apply = _experts
CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None


class Worker(CPUWorker):
    pass
