"""The host settings that change a plan."""

from dataclasses import dataclass, field, fields
from typing import Any


def _flag(default: object, help: str, host: str | None = None) -> Any:
    """`host` names the only host that has this setting."""
    return field(default=default, metadata={"help": help, "host": host})


@dataclass(frozen=True)
class Options:
    """Most fields are flags of `mlafuse explain`, under vLLM's name where it has one."""

    host: str = _flag("vllm", "vllm (the default) or sglang")
    dtype: str = _flag("auto", "the model's dtype")
    kv_cache_dtype: str = _flag("auto", "the KV cache's dtype, such as fp8")
    quantization: str = _flag("", "an online quantisation, such as fp8, or the checkpoint's method")
    linear_backend: str = _flag("auto", "the FP8 GEMM back end")
    attention_backend: str = _flag("auto", "the attention back end")
    moe_backend: str = _flag("auto", "the MoE back end")
    enforce_eager: bool = _flag(False, "no compilation and no CUDA graphs")
    aiter: bool = _flag(False, "use AITER, on AMD GPUs")
    tensor_parallel_size: int = _flag(1, "tensor-parallel ranks")
    data_parallel_size: int = _flag(1, "data-parallel ranks")
    decode_context_parallel_size: int = _flag(1, "decode context-parallel ranks")
    enable_expert_parallel: bool = _flag(False, "split the experts between ranks")
    enable_dbo: bool = _flag(False, "overlap two micro-batches")
    enable_lora: bool = _flag(False, "serve LoRA adapters")
    batch_invariant: bool = _flag(False, "batch-invariant (deterministic) mode")
    cpu_offload_gb: float = _flag(0.0, "GiB of weights kept on the CPU")
    speculative_config: str = _flag("", "vLLM's speculative decoding settings, as JSON", "vllm")
    kv_transfer_config: str = _flag("", "vLLM's KV connector settings, as JSON", "vllm")
    pipeline_parallel_size: int = _flag(1, "pipeline stages")
    prefill_context_parallel_size: int = _flag(1, "prefill context-parallel ranks")
    enable_hisparse: bool = _flag(False, "keep a sparse model's cache on the CPU")
    attn_dp_size: int = _flag(1, "SGLang's DP attention groups among the TP ranks", "sglang")
    moe_a2a_backend: str = _flag("none", "SGLang's all-to-all back end, such as deepep", "sglang")
    speculative_algorithm: str = _flag("", "SGLang's speculation, such as eagle", "sglang")
    speculative_eagle_topk: int = _flag(1, "SGLang's draft tokens for each step", "sglang")
    # Only a launch in a host's own words sets these.
    quantization_config: str = ""  # vLLM's, as JSON
    prefill_attention_backend: str = ""
    decode_attention_backend: str = ""
    mxfp4_moe_precision: str = "default"  # of the inputs to FlashInfer's MXFP4 experts in SGLang
    fp8_wo_a: bool = False  # whether SGLang is told to keep DeepSeek-V4's wo_a in FP8
    features: tuple[Any, ...] = ()  # further members of the host's `Feature`

    @property
    def attention_ranks(self) -> int:
        """How many ranks share one layer's heads."""
        # SGLang takes its prefill context-parallel ranks from among the tensor-parallel ones.
        context = self.prefill_context_parallel_size if self.host == "sglang" else 1
        return self.tensor_parallel_size // (self.attn_dp_size * context)


FLAGS = tuple(option for option in fields(Options) if option.metadata)


def flag_of(name: str) -> str:
    """The flag for a field of Options."""
    return "--" + name.replace("_", "-")
