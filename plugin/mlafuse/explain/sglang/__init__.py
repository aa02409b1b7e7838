"""What SGLang will build."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from mlafuse.checkpoint import Family, Method, Model, Module, Scheme, Weights, schemes
from mlafuse.checkpoint.methods import ModelOpt
from mlafuse.checkpoint.modules import attention_module
from mlafuse.errors import InputError
from mlafuse.explain.host import Attention, Host, Online, arguments, by_token_if
from mlafuse.explain.options import Options, flag_of
from mlafuse.explain.sglang import attention, gemms
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.plan import Launch, Layer, Obstacle, Projection
from mlafuse.plan import sglang as rules
from mlafuse.plan.sglang import Feature

_HOOKED = (Family.DEEPSEEK, Family.GLM_LITE, Family.DEEPSEEK_SPARSE, Family.GLM_SPARSE)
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
        options = self.options
        # Without --enable-dp-attention, --dp-size starts whole replicas.
        features = {
            Feature.CONTEXT_PARALLEL: options.decode_context_parallel_size > 1,
            Feature.MICRO_BATCHES: options.enable_dbo,
            Feature.LORA: options.enable_lora,
            Feature.OFFLOAD: options.cpu_offload_gb,
            Feature.DETERMINISTIC: options.batch_invariant,
        }
        return rules.launch(self.gpu, [feature for feature, on in features.items() if on])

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
        model, found = self.model, []
        if draft:  # Such a layer is built only for speculation, and has a pool of its own.
            found.append(Obstacle(f"not verified with {Feature.SPECULATION}"))
        if model.mla and model.family not in _HOOKED:
            found.append(Obstacle(f"the attention layers of {model.architecture} are not hooked"))
        if model.config["llama_4_scaling"]:
            found.append(rules.LLAMA_4_SCALING)
        return tuple(found)

    def completed(self, layer: Layer, attention: Attention | None) -> Layer:
        if not (layer.mla and attention and attention.backend):
            return layer
        found = list(rules.layer_obstacles(layer, attention.backend, self.model.sparse))
        if self._keeps_w_uk_in_fp8(layer):
            found.append(rules.fp8_w_uk(self.model.sparse))
        # Only the weights tell a k_scale. Checkpoints that have one declare an FP8 cache.
        scaled = bool(self.method and self.method.kv_cache)
        if note := rules.advice(layer, self.gpu, self.launch(), attention.backend, scaled):
            self.notes.append(note)
        mla = replace(layer.mla, indexer=None)  # the adapter does not look inside it
        return replace(layer, mla=mla, obstacles=(*layer.obstacles, *found))

    def _keeps_w_uk_in_fp8(self, layer: Layer) -> bool:
        """SGLang widens kv_b_proj's weights only from blocks of 128 x 128."""
        scheme = self.scheme(
            attention_module(self.model, "sglang", layer.index, "kv_b_proj"), layer.draft
        )
        return scheme.is_fp8 and scheme.block != (128, 128)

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
        method = self.method.name if self.method else options.quantization
        if scheme.block:
            backend = options.linear_backend
            gemm = gemms.block(gpu, scheme, module.shape, self.dtype, backend, options.aiter)
        elif method == "compressed-tensors" and scheme.weights == Weights.TENSOR:
            gemm = rules.TORCH_GEMM, None
        else:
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
