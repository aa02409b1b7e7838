"""What SGLang will build."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from mlafuse.checkpoint import Method, Model, Module, Scheme, Weights, schemes
from mlafuse.checkpoint.methods import ModelOpt
from mlafuse.errors import InputError
from mlafuse.explain.host import Attention, Host, Online, arguments, by_token_if
from mlafuse.explain.options import Options, flag_of
from mlafuse.explain.sglang import attention, gemms
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.plan import Launch, Obstacle, Projection

NOT_HOOKED = Obstacle("this version of mlafuse does not hook SGLang's attention layers")

_ONLINE = {
    "fp8": Online(schemes.DYNAMIC, schemes.DYNAMIC),
    "w8a8_fp8": Online(schemes.PER_TOKEN, schemes.PER_TOKEN),
    "mxfp8": Online(schemes.MXFP8, schemes.MXFP8),
    "quark_mxfp4": Online(schemes.MXFP4, schemes.MXFP4),
    "mxfp4": Online(None, schemes.MXFP4),
    "nvfp4_online": Online(None, schemes.NVFP4),
    "quark_int4fp8_moe": Online(schemes.DYNAMIC, schemes.UNKNOWN),
}
_CHECKPOINT_METHODS = (
    *("awq", "awq_marlin", "bitsandbytes", "compressed-tensors", "gguf", "gptq", "gptq_marlin"),
    *("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "moe_wna16", "quark"),
    *("w4afp8", "w8a8_int8"),
)
_FLAGS = {
    "host": None,
    "aiter": None,
    "enable_expert_parallel": None,
    "linear_backend": "--fp8-gemm-backend",
    "moe_backend": "--moe-runner-backend",
    "enforce_eager": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    "tensor_parallel_size": "--tp-size",
    "data_parallel_size": "--dp-size",
    "decode_context_parallel_size": "--dcp-size",
    "enable_dbo": "--enable-two-batch-overlap",
    "batch_invariant": "--enable-deterministic-inference",
}


class Sglang(Host):
    """SGLang 1.0.1."""

    ONLINE = _ONLINE
    CHOICES: ClassVar[Mapping[str, Collection[str]]] = {
        "quantization": (*_ONLINE, *_CHECKPOINT_METHODS),
        "kv_cache_dtype": attention.CACHE_DTYPES,
        "attention_backend": attention.BACKENDS,
        "linear_backend": gemms.BLOCK_BACKENDS,
    }

    def __init__(self, model: Model, method: Method | None, gpu: Gpu, options: Options) -> None:
        if options.kv_cache_dtype == "fp8":
            options = replace(options, kv_cache_dtype="fp8_e4m3")
        super().__init__(model, method, gpu, options)
        for name in ("speculative_config", "kv_transfer_config"):
            if getattr(options, name):
                raise InputError(f"{flag_of(name)} is vLLM's; SGLang has no such flag")
        if method and self.online:
            raise InputError(
                f"--quantization {options.quantization}: the checkpoint is already quantised with "
                f"{method.name}, and SGLang cannot quantise only the layers that it leaves out"
            )

    def launch(self) -> Launch:
        return Launch("sglang")

    def attention(self) -> Attention:
        model, options = self.model, self.options
        backend = options.attention_backend
        if backend == "auto":
            heads = model.num_heads // options.tensor_parallel_size
            backend = attention.default_backend(model, self.gpu, heads)
        declared = self.method.kv_cache if self.method else None
        cache = attention.cache(model, self.gpu, options.kv_cache_dtype, declared, options.aiter)
        return Attention(backend, cache)

    def obstacles(self, attention: Attention | None, draft: bool) -> tuple[Obstacle, ...]:
        return (NOT_HOOKED,)

    def scheme(self, module: Module, draft: bool) -> Scheme:
        if draft and isinstance(self.method, ModelOpt) and self.method.algorithm == "nvfp4":
            return schemes.PLAIN
        scheme = super().scheme(module, draft)
        if module.is_experts:
            return scheme
        if scheme.inputs == Quant.FP8_TENSOR:  # On CUDA, every dynamic scale is a token's.
            scheme = replace(scheme, open_scale=True)
        return by_token_if(not self.gpu.is_rocm, scheme)

    def projection(self, module: Module, scheme: Scheme) -> Projection:
        gpu, options, quant = self.gpu, self.options, scheme.inputs
        if scheme.weights == Weights.PLAIN:
            return Projection(module.name)
        if not scheme.is_fp8:
            kind = "weight-only" if quant == Quant.NONE else quant
            return Projection(module.name, quant, f"SGLang's {kind} GEMM")
        if not gpu.fp8_gemm and not gpu.is_rocm:
            return Projection(module.name, quant, "Marlin")
        if scheme.block:
            backend = options.linear_backend
            gemm = gemms.block(gpu, scheme, module.shape, self.dtype, backend, options.aiter)
        else:
            method = self.method.name if self.method else options.quantization
            gemm = gemms.unblocked(gpu, quant, method, options.aiter)
        return Projection(module.name, quant, *gemm)

    def command(self, model: str) -> tuple[dict[str, str], list[str]]:
        options = self.options
        words = ["sglang", "serve", "--model-path", model, "--enable-mlafuse"]
        words += arguments(options, _FLAGS)
        if options.enable_expert_parallel:
            words += ["--ep-size", str(options.tensor_parallel_size)]
        return {"SGLANG_USE_AITER": "1"} if options.aiter else {}, words

    def _automatic_dtype(self) -> str:
        return "bfloat16" if self.model.dtype == "bfloat16" else "float16"
