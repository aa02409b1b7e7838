"""What vLLM will build, and which of it the adapter hooks."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar

from mlafuse.errors import InputError, unknown
from mlafuse.formats import Quant, mxfp4
from mlafuse.fusions import Fusion
from mlafuse.hardware import Gpu
from mlafuse.hardware.gpus import AITER_GPUS
from mlafuse.hosts.options import Options
from mlafuse.hosts.prediction import Attention, Prediction, arguments, by_token_if
from mlafuse.hosts.vllm.rules import attention, checkpoints, experts, gemms, line, online, windowed
from mlafuse.hosts.vllm.rules import launch as rules
from mlafuse.hosts.vllm.rules import sparse as sparse_rules
from mlafuse.hosts.vllm.rules.families import COMPILED, OWN_O_PROJ, PLAIN_DECODERS, WITH_WRAPPER
from mlafuse.hosts.vllm.rules.launch import Feature
from mlafuse.hosts.vllm.rules.moe import MOE, OTHER_BACKENDS
from mlafuse.model import families
from mlafuse.model.checkpoint import Method, Model, Module, Scheme, Weights
from mlafuse.model.checkpoint.modules import O_PROJ, attention_module, wq_b_module
from mlafuse.model.layer import Cache, Layer, Projection
from mlafuse.model.obstacles import Obstacle, only
from mlafuse.plan import Launch
from mlafuse.plan.facts import Pattern

# Families whose cache is not rows of latent and RoPE.
_OWN_CACHES = {
    families.DEEPSEEK_V4: Cache("deepseek_v4", "the model has compressed caches of its own"),
    families.MINICPM3: Cache("per-head", "vLLM caches whole keys and values for this model"),
}
_FLAGS = dict.fromkeys(("host", "aiter", "batch_invariant"))


class Vllm(Prediction):
    """vLLM 0.36."""

    TITLE = "vLLM"
    MOE = MOE
    SHARED_EXPERTS = (1,)
    READERS = checkpoints.READERS
    FUSIONS = rules.FUSIONS
    PROGRAMS = line.PROGRAMS
    SWITCH = line.SWITCH
    INCOMPLETE = (
        *("enable_dbo", "enable_hisparse"),
        *("decode_context_parallel_size", "prefill_context_parallel_size"),
    )
    ONLINE = online.ONLINE
    CHOICES: ClassVar[Mapping[str, Collection[str]]] = {
        "quantization": (*online.ONLINE, *online.CHECKPOINT_METHODS),
        "kv_cache_dtype": attention.CACHE_DTYPES,
        "linear_backend": gemms.LINEAR_BACKENDS,
        "moe_backend": (*MOE.backends, *OTHER_BACKENDS),
    }
    read_line = staticmethod(line.read)

    def __init__(self, model: Model, method: Method | None, gpu: Gpu, options: Options) -> None:
        super().__init__(model, method, gpu, options)
        self._compiled = model.family in COMPILED and not options.enforce_eager
        aiter = options.aiter and gpu.architecture in AITER_GPUS
        custom = not self._compiled or aiter or bool(method and method.has_blocks)
        swaps = bool(method and method.name == "compressed-tensors")
        self._site = gemms.Site(gpu, self.dtype, aiter, self._compiled, swaps, custom)
        self._targets: list[Module] = []
        self._configured = online.Configured(options.quantization_config)
        if self._configured.unfollowed:
            self.notes.append("this plan follows only the shorthand names in --quantization-config")

    @staticmethod
    def variables(options: Options) -> dict[str, str]:
        switches = {
            "VLLM_ROCM_USE_AITER": options.aiter,
            "VLLM_BATCH_INVARIANT": options.batch_invariant,
        }
        return {name: "1" for name, on in switches.items() if on}

    def launch(self) -> Launch:
        quantisers = frozenset(Pattern)
        if self.gpu.is_rocm:
            quantisers -= {Pattern.PACKED} if self._site.aiter else {Pattern.GROUP, Pattern.PACKED}
            quantisers -= {Pattern.MXFP8}
        all_reduce = self.gpu.architecture in ("sm90", "sm100", "sm103") or self._site.aiter
        if all_reduce and self._compiled and self.options.tensor_parallel_size > 1:
            self.notes.append("in small batches, vLLM's all-reduce fusion keeps the input norm")
        obstacles = rules.feature_obstacles(_features(self.options))
        left = rules.LEFT_TO_AITER if self._site.aiter else frozenset()
        return Launch(
            host="vllm",
            fusions=rules.FUSIONS,
            compiled=self._compiled,
            quantisers=quantisers,
            obstacles=obstacles,
            left_to_aiter=left,
            readable_gemms=rules.READABLE_GEMMS,
            all_or_none=rules.ALL_OR_NONE,
        )

    def is_windowed(self) -> bool:
        return windowed.is_hooked(self.model, self.gpu, self.options.attention_backend)

    def attention(self) -> Attention:
        model, options = self.model, self.options
        if self.is_windowed():
            if not options.kv_cache_dtype.startswith(("auto", "fp8")):
                self.refusal = f"vLLM will not start: {windowed.BACKEND} needs an FP8 KV cache"
            return Attention(windowed.BACKEND, windowed.cache_of(windowed.STORED_DTYPE))
        if model.family in _OWN_CACHES:
            return Attention(None, _OWN_CACHES[model.family])
        declared = self.method.kv_cache if self.method else None
        asked, why = attention.requested_dtype(model, self.gpu, options.kv_cache_dtype, declared)
        heads = model.num_heads // options.tensor_parallel_size
        usable = attention.usable(model, self.gpu, asked, heads, options.aiter)
        backend = self._named_backend(usable, asked) or next(iter(usable), None)
        if backend is None:
            self.refusal = (
                f"vLLM will not start: it has no attention back end for this model on "
                f"{self.gpu.architecture} with the KV cache dtype {asked}"
            )
        stored = attention.stored_dtype(backend, asked)
        if stored != asked:
            why = f"{backend} turns {asked} into it"
        cache = rules.cache_of(stored)
        return Attention(backend, replace(cache, reason=f"{cache.reason}: {why}") if why else cache)

    def obstacles(self, attention: Attention | None, draft: bool) -> tuple[Obstacle, ...]:
        model = self.model
        found = []
        if self.is_windowed():
            return ()
        if model.family.sparse and attention and attention.backend:
            pass  # see `completed`
        elif model.sparse and model.family != families.DEEPSEEK_V4:
            found.append(rules.SPARSE)
        elif model.mla and model.family not in WITH_WRAPPER:
            unhooked = Obstacle(f"the attention layers of {model.architecture} are not hooked")
            hooks = rules.LAYER_HOOKS | {Fusion.INPUT_NORM}  # that one needs an MLA layer of ours
            found.append(replace(unhooked, fusions=hooks) if self._compiled else unhooked)
        elif attention and attention.backend:
            context_parallel = self.options.decode_context_parallel_size > 1
            found += rules.attention_obstacles(
                attention.backend, context_parallel, self._site.aiter
            )
            found += rules.cache_obstacles(self.options.kv_cache_dtype, self.dtype)
            if not self._compiled and model.family not in PLAIN_DECODERS:
                reason = f"the input norm of {model.architecture} is not hooked"
                found.append(only(Fusion.INPUT_NORM_QUANT, reason))
        elif attention:
            found.append(Obstacle("vLLM has no attention back end for this GPU and cache"))
        return tuple(found)

    def block_fp8_experts(self, backend: str) -> Projection:
        gemm = rules.TRITON_EXPERTS if backend == "triton" else f"the {backend} MoE back end"
        return rules.block_fp8_experts(gemm, ue8m0=self.gpu.architecture in gemms.DEEP_GEMM)

    def tiles_int4_experts(self, width: int) -> bool:
        backend = experts.backend_for(self.gpu, self.options.moe_backend)
        return experts.tiles_unpadded(backend, width)

    def mxfp4_experts(self, width: int) -> Projection | None:
        backend = experts.backend_for(self.gpu, self.options.moe_backend)
        if not experts.packs_unpadded(backend, width):
            return None
        return Projection("experts", Quant.FP8_GROUP128, mxfp4.PACKED_EXPERTS)

    def completed(self, layer: Layer, attention: Attention | None) -> Layer:
        backend = attention and attention.backend
        mla = layer.mla
        if not (mla and backend):
            return layer
        if self.model.architecture in OWN_O_PROJ:
            layer = replace(layer, mla=replace(mla, o_proj=None))
        transformed = [rules.TRANSFORMED] if self._is_transformed(layer.index) else []
        o_proj = attention_module(self.model, layer.index, O_PROJ)
        if self.method and self.method.transforms(o_proj):
            transformed.append(rules.TRANSFORMED_OUTPUT)
        if not self.model.family.sparse:
            found = {
                rules.SCALED_QUERY: self.model.config["llama_4_scaling"].value,
                rules.GATHERED_INPUT: self._gathers_input(layer.index),
            }
            return replace(
                layer, obstacles=(*layer.obstacles, *transformed, *filter(found.get, found))
            )
        own = sparse_rules.obstacles(
            layer.index,
            mla,
            dtype=self.dtype,
            architecture=self.gpu.architecture,
            backend=backend,
            context_parallel=self.options.decode_context_parallel_size > 1,
        )
        wq_b = wq_b_module(self.model, layer.index)
        if wq_b and self.method and self.method.transforms(wq_b):
            transformed.append(rules.TRANSFORMED_INDEX)
        reader = [Projection("wk_weights_proj")] if mla.indexer else []
        return replace(
            layer,
            inputs=(*layer.inputs, *reader),
            obstacles=(*layer.obstacles, *transformed, *own),
            needs=sparse_rules.needs(mla),
        )

    def scheme(self, module: Module, draft: bool) -> Scheme:
        scheme = super().scheme(module, draft)
        if not self.method or scheme.weights == Weights.PLAIN:
            scheme = self._configured.scheme(module, otherwise=scheme)
        if module.is_experts:
            return scheme
        is_target = scheme.weights == Weights.PLAIN and module.name != O_PROJ
        if self.method and self.online and self.online.linear and is_target:
            self._targets.append(module)
            scheme = self.online.linear
        return by_token_if(self.gpu.fp8_gemm and not self.gpu.is_rocm, scheme)

    def projection(self, module: Module, scheme: Scheme) -> Projection:
        found = self._projection(module, scheme)
        rotated = self.method and "input" in self.method.transforms(module)
        return replace(found, accepts=None) if rotated else found

    def _projection(self, module: Module, scheme: Scheme) -> Projection:
        if scheme.weights == Weights.PLAIN:
            return Projection(module.name)
        backend, where = self.options.linear_backend, self.gpu.architecture
        if not scheme.is_fp8:
            kind, form = "weight-only" if scheme.inputs == Quant.NONE else scheme.inputs, None
            if scheme.inputs.block_size:
                form = gemms.microscaled_form(self.gpu, scheme.inputs, module.shape, backend)
            return Projection(module.name, scheme.inputs, f"vLLM's {kind} GEMM", form)
        gemm = gemms.choose(self._site, scheme, module.shape, backend)
        if gemm is None and backend != "auto":
            raise InputError(
                f"--linear-backend {backend}: it has no kernel for {module.name}, with "
                f"{scheme.inputs} input and weights of shape {module.shape}, on {where}"
            )
        if gemm is None or self._refuses(module, scheme, gemm):
            self.refusal = f"vLLM will not start: it has no GEMM for these weights on {where}"
            return Projection(module.name, scheme.inputs, "no GEMM")
        return Projection(module.name, scheme.inputs, gemm.name, gemm.accepts)

    def command(self, model: str) -> list[str]:
        options = self.options
        words = ["vllm", "serve", model, *self.SWITCH]
        if self._targets:
            layers = self.model.layers + self.model.draft_layers
            config = online.targets_config(options.quantization, self._targets, layers)
            words += ["--quantization-config", config]
        elif self.method and self.online:
            self.notes.append(
                f"--quantization {options.quantization} changes nothing: it applies only to "
                "attention projections that the checkpoint leaves in 16 bits"
            )
        if self.method:
            options = replace(options, quantization="")
        if options.attention_backend != "auto":
            options = replace(options, attention_backend=options.attention_backend.upper())
        return words + arguments(options, _FLAGS)

    def _automatic_dtype(self) -> str:
        return "float16" if self.model.dtype == "float16" else "bfloat16"

    def _refuses(self, module: Module, scheme: Scheme, gemm: gemms.Gemm) -> bool:
        """Whether the method declines a GEMM that would leave the input in 16 bits."""
        if self.method is None or module in self._targets[-1:]:
            return scheme.weights == Weights.CHANNEL and gemm.backend == "marlin"
        return self.method.name == "quark" and not self.gpu.fp8_gemm and not self.gpu.is_rocm

    def _is_transformed(self, index: int) -> bool:
        family = self.model.family
        names = (*family.a_proj[1:], family.q_b_proj)
        modules = (attention_module(self.model, index, name) for name in names)
        return bool(self.method and any(map(self.method.transforms, modules)))

    def _gathers_input(self, index: int) -> bool:
        """Whether the layer is one of sequence-parallel MoE, whose ranks norm a share each."""
        options = self.options
        return (
            self.model.family == families.DEEPSEEK
            and options.enable_expert_parallel
            and min(options.tensor_parallel_size, options.data_parallel_size) > 1
            and min(index, self.model.layers - 1) in self.model.expert_layers
        )

    def _named_backend(self, usable: list[str], cache_dtype: str) -> str | None:
        name = self.options.attention_backend.upper()
        if name == "AUTO":
            return None
        if name not in attention.BACKENDS:
            raise unknown("--attention-backend", name, attention.BACKENDS)
        if name not in usable:
            raise InputError(
                f"--attention-backend {name}: it cannot serve this model on "
                f"{self.gpu.architecture} with the KV cache dtype {cache_dtype}; "
                f"{' or '.join(usable) or 'no back end'} can"
            )
        return name


def _features(options: Options) -> list[Feature]:
    features = {
        Feature.PREFILL_CONTEXT_PARALLEL: options.prefill_context_parallel_size > 1,
        Feature.HISPARSE: options.enable_hisparse,
        Feature.LORA: options.enable_lora,
        Feature.OFFLOAD: options.cpu_offload_gb,
        Feature.BATCH_INVARIANT: options.batch_invariant,
        Feature.SPREAD_EXPERTS: options.enable_expert_parallel or options.data_parallel_size > 1,
    }
    return [feature for feature, on in features.items() if on or feature in options.features]
