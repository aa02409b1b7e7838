"""Real vLLM engines that serve on the CPU, over the reference ops."""

from engines import VARIANTS, Engine, preloading
from teacher_forcing import ARGUMENTS

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "MLAFUSE_BACKEND": "reference",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
}
# GLM-4.7-Flash's widths, which are the least that the fused projections take.
MODEL = {
    "hidden_size": 2048,
    "intermediate_size": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "vocab_size": 256,
    "max_position_embeddings": 4096,
}
ENGINE = ARGUMENTS | {
    "max_model_len": 128,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 24,
    "worker_cls": "cpu_worker.Worker",
    "distributed_executor_backend": "uni",
    "kernel_config": {"enable_jit_warmup": False},
}
TWO_RANKS = VARIANTS["mlafuse-eager"] | {"distributed_executor_backend": "mp"}
# The CPU does not chunk prompts, nor replay a trace beside a draft.
WITH_A_DRAFT = {"max_num_batched_tokens": 128, "enable_trace_replay": False}
SIZES, SPECULATION_SIZES = (72, 4), (24, 6)
PHASES = ("prefill", "decode")


class CpuEngine(Engine):
    """The process that starts one must have `ENVIRONMENT`."""

    def _context(self):
        return preloading("cpu_preload")
