"""What SGLang will build."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from mlafuse.errors import InputError
from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.hosts.options import Options
from mlafuse.hosts.prediction import Attention, Online, Prediction, arguments, by_token_if
from mlafuse.hosts.sglang.rules import attention, checkpoints, gemms, line, windowed
from mlafuse.hosts.sglang.rules import families as built
from mlafuse.hosts.sglang.rules import launch as rules
from mlafuse.hosts.sglang.rules.launch import Feature
from mlafuse.hosts.sglang.rules.moe import MOE, OTHER_BACKENDS
from mlafuse.model import families
from mlafuse.model.checkpoint import Method, Model, Module, Scheme, Weights, schemes
from mlafuse.model.checkpoint.methods.modelopt import ModelOpt
from mlafuse.model.checkpoint.modules import attention_module, layer_modules
from mlafuse.model.layer import Layer, Projection
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Launch
from mlafuse.plan.moe_backends import SM10X

_ONLINE = {
    "fp8": Online(schemes.DYNAMIC, schemes.DYNAMIC),
    "w8a8_fp8": Online(schemes.PER_TOKEN, schemes.PER_TOKEN),
    "mxfp8": Online(schemes.MXFP8, schemes.MXFP8),
    "quark_mxfp4": Online(schemes.MXFP4, schemes.MXFP4),
    "mxfp4": Online(None, schemes.MXFP4),
    "nvfp4_online": Online(None, schemes.NVFP4),
    "quark_int4fp8_moe": Online(schemes.DYNAMIC, schemes.UNKNOWN),
    # Such checkpoints declare nothing, so the flag names their format.
    "w8a8_int8": Online(schemes.UNKNOWN, schemes.UNKNOWN),
    "auto-round-int8": Online(schemes.UNKNOWN, schemes.UNKNOWN),
}
# The values of --quantization that take the place of a checkpoint's own method.
_REPLACING = {
    "compressed-tensors": ("w8a8_fp8", "w8a8_int8", "auto-round-int8"),
    "fp8": ("nvfp4_online", "quark_mxfp4"),
    "modelopt": ("nvfp4_online", "quark_mxfp4"),
}
_CHECKPOINT_METHODS = (
    *("awq", "awq_marlin", "bitsandbytes", "compressed-tensors", "gguf", "gptq", "gptq_marlin"),
    *("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "moe_wna16", "quark"),
    *("auto-round", "humming", "petit_nvfp4", "unquant", "w4afp8"),
)
_ALL_TO_ALL = (
    *("deepep", "deepep_v2", "flashinfer_megamoe", "flashinfer_nvlink_one_sided", "megamoe"),
    *("mooncake", "mori", "nixl", "pplx"),
)
# SGLang gives INT4 experts to Marlin whichever other MoE runner is named.
_NOT_MARLIN = ("triton", "flashinfer_trtllm")
_ALGORITHMS = (
    *("dflash", "dfly", "dspark", "eagle", "eagle3", "frozen_kv_mtp", "nextn", "ngram"),
    *("standalone", "uno"),
)
_FLAGS = {
    **dict.fromkeys(("host", "aiter", "enable_expert_parallel")),
    **{name: flag for name, (_, flag, *_) in line.OPTIONS.items()},
    "enforce_eager": " ".join(line.NO_GRAPHS),
}


class Sglang(Prediction):
    """SGLang 1.0.1."""

    TITLE = "SGLang"
    MOE = MOE
    SHARED_EXPERTS = (0, 1)
    READERS = checkpoints.READERS
    RENAMED = checkpoints.RENAMED
    FUSIONS = rules.FUSIONS
    PROGRAMS = line.PROGRAMS
    SWITCH = line.SWITCH
    INCOMPLETE = (
        *("enable_dbo", "enable_hisparse", "enable_lora", "batch_invariant", "moe_a2a_backend"),
        *("decode_context_parallel_size", "prefill_context_parallel_size"),
        *("speculative_algorithm", "speculative_eagle_topk"),
    )
    ONLINE = _ONLINE
    CHOICES: ClassVar[Mapping[str, Collection[str]]] = {
        "quantization": (*_ONLINE, *_CHECKPOINT_METHODS),
        "kv_cache_dtype": attention.CACHE_DTYPES,
        "attention_backend": attention.BACKENDS,
        "prefill_attention_backend": attention.BACKENDS,
        "decode_attention_backend": attention.BACKENDS,
        "linear_backend": gemms.BLOCK_BACKENDS,
        "moe_a2a_backend": _ALL_TO_ALL,
        "speculative_algorithm": _ALGORITHMS,
        "moe_backend": (*MOE.backends, *OTHER_BACKENDS),
    }
    read_line = staticmethod(line.read)

    def __init__(self, model: Model, method: Method | None, gpu: Gpu, options: Options) -> None:
        if options.kv_cache_dtype == "fp8":
            options = replace(options, kv_cache_dtype="fp8_e4m3")
        super().__init__(model, method, gpu, options)
        if options.cpu_offload_gb % 1:
            raise InputError(f"--cpu-offload-gb {options.cpu_offload_gb}: SGLang takes whole GiB")
        if method and self.online and options.quantization not in _REPLACING.get(method.name, ()):
            raise InputError(
                f"--quantization {options.quantization}: the checkpoint is already quantised with "
                f"{method.name}, and SGLang cannot quantise only the layers that it leaves out"
            )

    @staticmethod
    def variables(options: Options) -> dict[str, str]:
        switches = {MOE.aiter_switch: options.aiter, windowed.FP8_WO_A: options.fp8_wo_a}
        return dict.fromkeys(filter(switches.get, switches), "1")

    def launch(self) -> Launch:
        return self._launch

    @functools.cached_property
    def _launch(self) -> Launch:
        options = self.options
        features = {
            Feature.DECODE_CONTEXT: options.decode_context_parallel_size > 1,
            Feature.PREFILL_CONTEXT: options.prefill_context_parallel_size > 1,
            Feature.TREE_DRAFTS: options.speculative_eagle_topk > 1,
            Feature.FLASHINFER_DRAFTS: options.speculative_algorithm
            and self.model.mla
            and "flashinfer" in self._backends(),
            Feature.HISPARSE: options.enable_hisparse,
            Feature.LORA: options.enable_lora,
            Feature.OFFLOAD: options.cpu_offload_gb,
            Feature.DETERMINISTIC: options.batch_invariant,
            Feature.SPREAD_EXPERTS: options.enable_expert_parallel
            or options.moe_a2a_backend != "none",
        }
        aiter_input_norm = options.aiter and self._aiter_takes_the_input_norm()
        present = dict.fromkeys([*filter(features.get, features), *options.features])
        return rules.launch(present, options.aiter, aiter_input_norm)

    def _aiter_takes_the_input_norm(self) -> bool:
        """On gfx950 it emits MXFP4, and FP8 groups unless their scales are `weight_scale_inv`."""
        if self.gpu.architecture != "gfx950" or not (self.model.mla and self.model.mla.q_lora_rank):
            return False
        groups = self.method and self.method.name != "fp8"
        fused = (
            modules.inputs[0]
            for modules in layer_modules(self.model, self.RENAMED)
            if modules.inputs
        )
        inputs = {self.scheme(module, draft=False).inputs for module in fused}
        return Quant.MXFP4 in inputs or bool(groups and Quant.FP8_GROUP128 in inputs)

    def _backends(self) -> list[str]:
        """For prefill and for decode."""
        options, default = self.options, self.options.attention_backend
        if default == "auto":
            heads = self.model.num_heads // options.attention_ranks
            default = attention.default_backend(self.model, self.gpu, heads)
        phases = options.prefill_attention_backend, options.decode_attention_backend
        names = [name or default for name in phases]
        for name in names:
            attention.check(name, self.gpu)
        # SGLang swaps fa3 even when it was asked for.
        swaps = {"fa3": "triton"} if options.kv_cache_dtype == "fp8_e5m2" else {}
        return [swaps.get(name, name) for name in names]

    def is_windowed(self) -> bool:
        return windowed.is_hooked(self.model, self.gpu)

    def attention(self) -> Attention:
        model, options = self.model, self.options
        if self.is_windowed():  # SGLang takes this back end, whichever is named.
            if options.kv_cache_dtype not in ("auto", "fp8_e4m3"):
                self.refusal = f"SGLang will not start: {windowed.BACKEND} needs an FP8 KV cache"
            return Attention(windowed.BACKEND, windowed.CACHE)
        backend = " and ".join(dict.fromkeys(self._backends()))
        declared = self.method.kv_cache if self.method else None
        cache = attention.cache(model, self.gpu, options.kv_cache_dtype, declared, options.aiter)
        return Attention(backend, cache)

    def obstacles(self, attention: Attention | None, draft: bool) -> tuple[Obstacle, ...]:
        if self.is_windowed():
            return () if self.options.fp8_wo_a else (windowed.WIDENED_WO_A,)
        return built.obstacles(self.model.architecture)

    def block_fp8_experts(self, backend: str) -> Projection:
        return rules.block_fp8_experts(backend, self.gpu.is_rocm)

    def tiles_int4_experts(self, width: int) -> bool:
        backend = self.options.moe_backend
        if self.gpu.is_rocm or (backend == "auto" and self.gpu.architecture in SM10X):
            return False
        return backend not in _NOT_MARLIN

    def mxfp4_experts(self, width: int) -> Projection | None:
        backend = self.options.moe_backend
        if backend == "auto" and self.options.moe_a2a_backend == "none":
            backend = "flashinfer_mxfp4"
        if backend == "flashinfer_mxfp4" and self.options.mxfp4_moe_precision != "fp8":
            return windowed.FLASHINFER_EXPERTS
        return windowed.MARLIN_EXPERTS if backend == "marlin" else None

    def fuses_shared_expert(self) -> bool:
        experts = self.model.config["n_routed_experts"].value
        apart = families.DEEPSEEK_SPARSE, families.DEEPSEEK_V4
        return experts == 256 and self.model.family not in apart

    def completed(self, layer: Layer, attention: Attention | None) -> Layer:
        if not (layer.mla and attention and attention.backend):
            return layer
        config, selects = self.model.config, layer.mla.selects and not self.gpu.is_rocm
        joins = config["indexer_rope_interleave"].value or config["index_fused_neox_rope"].value
        found = {
            rules.QUANTISED_W_UK: self._quantises_w_uk(layer),
            rules.GATHERED_INPUT: self._gathers_input(layer),
            rules.HOSTS_INDEXER: selects and joins,
            rules.SSMAX: selects and config["indexer_ssmax_scaling"].value,
        }
        layer = replace(layer, obstacles=(*layer.obstacles, *filter(found.get, found)))
        # Only the weights tell a k_scale. Checkpoints that have one declare an FP8 cache.
        scaled = bool(self.method and self.method.kv_cache)
        if note := rules.advice(layer, self.gpu, self._launch, attention.backend, scaled):
            self.notes.append(note)
        return rules.completed(layer, attention.backend, self.gpu, self.options.aiter)

    def _quantises_w_uk(self, layer: Layer) -> bool:
        """SGLang widens kv_b_proj's weights only on CUDA, and only from blocks of 128 x 128."""
        model, name = self.model, self.method and self.method.name
        scheme = self.scheme(attention_module(model, layer.index, "kv_b_proj"), layer.draft)
        if scheme.is_fp8:
            return self.gpu.is_rocm or scheme.block != (128, 128)
        # With AITER on gfx950, it quantises the 16-bit weights of these two.
        narrowed = model.family == families.GLM_SPARSE or (
            name == "quark" and model.family == families.DEEPSEEK
        )
        return narrowed and self.options.aiter and self.gpu.architecture == "gfx950"

    def _gathers_input(self, layer: Layer) -> bool:
        """After experts with an all-to-all, each rank holds and norms a slice of the tokens."""
        options = self.options
        sliced = options.moe_a2a_backend != "none" and options.attention_ranks > 1
        return sliced and not layer.draft and layer.index - 1 in self.model.expert_layers

    def scheme(self, module: Module, draft: bool) -> Scheme:
        if draft and isinstance(self.method, ModelOpt) and self.method.algorithm == "nvfp4":
            return schemes.PLAIN
        online = self.online or Online(None, None)
        replacing = online.experts if module.is_experts else online.linear
        scheme = replacing or super().scheme(module, draft)
        if module.is_experts:
            return scheme
        if scheme.inputs == Quant.FP8_TENSOR:  # On CUDA, every dynamic scale is a token's.
            scheme = replace(scheme, open_scale=True)
        return by_token_if(not self.gpu.is_rocm, scheme)

    def projection(self, module: Module, scheme: Scheme) -> Projection:
        gpu, options, quant = self.gpu, self.options, scheme.inputs
        if scheme.weights == Weights.PLAIN or (module.name == "wo_a" and not options.fp8_wo_a):
            return Projection(module.name)
        if not scheme.is_fp8:
            kind = "weight-only" if quant == Quant.NONE else quant
            return Projection(
                module.name,
                quant,
                f"SGLang's {kind} GEMM",
                gemms.microscaled(gpu, scheme, options.linear_backend),
            )
        if not gpu.fp8_gemm and not gpu.is_rocm:
            return Projection(module.name, quant, "Marlin")
        replaced = self.online and self.online.linear
        method = self.method.name if self.method and not replaced else options.quantization
        if scheme.block:
            backend = options.linear_backend
            gemm = gemms.block(gpu, scheme, module.shape, self.dtype, backend, options.aiter)
        elif scheme.weights == Weights.TENSOR and (gpu.is_rocm or method == "compressed-tensors"):
            gemm = rules.TORCH_GEMM, None
        else:
            gemm = gemms.unblocked(gpu, quant, method, options.aiter)
        return Projection(module.name, quant, *gemm)

    def command(self, model: str) -> list[str]:
        options = self.options
        words = [
            "sglang",
            "serve",
            "--model-path",
            model,
            *self.SWITCH,
            *arguments(options, _FLAGS),
        ]
        if options.enable_expert_parallel:
            words += ["--ep-size", str(options.tensor_parallel_size)]
        return words

    def _automatic_dtype(self) -> str:
        return "bfloat16" if self.model.dtype == "bfloat16" else "float16"
