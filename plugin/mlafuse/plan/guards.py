"""The guards. Each returns the reason against a fusion, or None."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlafuse.formats import Activation, CacheLayout, Quant, ScaleLayout, indexer, projections
from mlafuse.formats.shape import norm_refusal
from mlafuse.hardware import CPU, Gpu
from mlafuse.plan.decisions import Decision, LayerPlan, MoeChoice, Plan
from mlafuse.plan.facts import (
    PLAIN_GEMM,
    Kernels,
    Launch,
    Layer,
    Mla,
    Obstacle,
    Pattern,
    Projection,
)
from mlafuse.settings import Backend, Fusion, Settings

_DTYPES = ("bfloat16", "float16")
_IN_A_POOL = (Fusion.STORE_KV, Fusion.GATHER_KV)
_BY_PATTERN = (Fusion.INPUT_NORM_QUANT, Fusion.Q_NORM_QUANT)
_PATTERN_QUANTS = {
    Pattern.STATIC: Quant.FP8_STATIC,
    Pattern.TOKEN: Quant.FP8_TOKEN,
    Pattern.GROUP: Quant.FP8_GROUP128,
    Pattern.PACKED: Quant.FP8_GROUP128,
    Pattern.MXFP8: Quant.MXFP8,
    Pattern.MXFP4: Quant.MXFP4,
    Pattern.NVFP4: Quant.NVFP4,
}


def decide(
    layers: Sequence[Layer],
    gpu: Gpu,
    launch: Launch,
    settings: Settings,
    kernels: Kernels,
    moe: MoeChoice | None = None,
) -> Plan:
    """Decide every fusion of every layer."""
    guards = _Guards(gpu, launch, settings, kernels)
    patterns = {pattern: guards.pattern(pattern) for pattern in Pattern}
    searches = any(each.enabled for each in patterns.values())
    return Plan(
        gpu=gpu,
        launch=launch,
        backend=backend_for(gpu, settings.backend, kernels),
        layers=tuple(guards.layer(layer) for layer in sorted(layers, key=lambda each: each.draft)),
        patterns=patterns,
        moe=moe,
        by_pattern=frozenset(it for it in _BY_PATTERN if searches and not guards.common(it)),
    )


def candidates(backend: Backend) -> tuple[Backend, ...]:
    """What a setting allows, best first. `auto` never picks the slow reference."""
    return (Backend.NATIVE, Backend.TRITON) if backend == Backend.AUTO else (backend,)


def backend_for(gpu: Gpu, backend: Backend, kernels: Kernels) -> Backend | None:
    """The back end that runs the ops on `gpu` under this setting, if any does."""
    return next((each for each in candidates(backend) if not _refusal(gpu, each, kernels)), None)


def backend_refusal(gpu: Gpu, backend: Backend, kernels: Kernels) -> str | None:
    """Why nothing that this setting allows can run the ops on `gpu`."""
    reasons = [_refusal(gpu, each, kernels) or "" for each in candidates(backend)]
    return "; ".join(dict.fromkeys(reasons)) if all(reasons) else None


def _refusal(gpu: Gpu, backend: Backend, kernels: Kernels) -> str | None:
    if backend == Backend.REFERENCE:
        return None
    if gpu == CPU:
        return "there is no GPU"
    if not gpu.known:
        return f"{gpu.architecture} is not a GPU that mlafuse knows"
    if backend == Backend.TRITON:
        return kernels.triton_failure
    if kernels.failure:
        return kernels.failure
    if gpu.architecture not in kernels.architectures:
        built = ", ".join(sorted(kernels.architectures))
        return f"the native library was built for {built}, not {gpu.architecture}"
    return None


def pattern_of(form: Activation) -> Pattern | None:
    """The FX pattern that produces `form`."""
    if form.quant.group_size:
        return Pattern.PACKED if form.layout == ScaleLayout.PACKED else Pattern.GROUP
    return next((each for each, quant in _PATTERN_QUANTS.items() if quant == form.quant), None)


def needs_hook(form: Activation, launch: Launch) -> bool:
    """Whether no FX pattern can fuse a norm that emits `form`."""
    return not launch.compiled or pattern_of(form) not in launch.quantisers


@dataclass(frozen=True)
class _Guards:
    gpu: Gpu
    launch: Launch
    settings: Settings
    kernels: Kernels

    def layer(self, layer: Layer) -> LayerPlan:
        own = {Fusion.INPUT_NORM_QUANT: self._input_norm(layer)}
        if layer.mla:
            own[Fusion.INPUT_NORM] = self._plain_input_norm(layer)
            own |= self._attention(layer.mla)
            own[Fusion.PROJECTIONS] = self._projections(layer, layer.mla)
            own |= _pool(layer.mla, own[Fusion.ROPE_STORE])
        fusions: dict[Fusion, Decision] = {}
        for fusion in (each for each in Fusion if self.launch.pooled or each not in _IN_A_POOL):
            lacks = "indexer" if layer.mla else "MLA"
            verdict = own.get(fusion, Decision(False, f"the layer has no {lacks}"))
            against = _first(layer.obstacles, fusion) if layer.mla or fusion in own else None
            if verdict.enabled:
                against = against or self.common(fusion)
                if layer.dtype not in _DTYPES:
                    against = against or f"the model is {layer.dtype}, not bfloat16 or float16"
                for base in _rests_on(fusion, layer):
                    if not fusions[base].enabled:
                        against = against or f"it needs {base}, which is off"
            fusions[fusion] = Decision(False, against) if against else verdict
        needed = (each for each in own if each in layer.bundle)
        if missing := next((each for each in needed if not fusions[each].enabled), None):
            without = Decision(False, f"in this layer it needs {missing}, which is off")
            resting = (name for name in fusions if name not in layer.apart)
            fusions |= {name: without for name in list(resting) if fusions[name].enabled}
        return LayerPlan(layer, fusions)

    def pattern(self, pattern: Pattern) -> Decision:
        if not self.launch.compiled:
            return Decision(False, f"{self.launch.host} does not compile this model")
        quant = _PATTERN_QUANTS[pattern]
        if quant.block_size and not self.gpu.multiplies(quant):
            return Decision(False, f"{self.gpu.architecture} has no GEMM for such input")
        against = (
            self._missing_quantiser(pattern)
            or self._unproducible(quant)
            or (self.common(Fusion.Q_NORM_QUANT) and self.common(Fusion.INPUT_NORM_QUANT))
        )
        return Decision(not against, against or "the host's quantiser and our kernel both exist")

    def common(self, fusion: Fusion) -> str | None:
        """What rules `fusion` out whatever the layer."""
        if fusion in self.settings.disable:
            return "turned off by MLAFUSE_DISABLE"
        if fusion in self.launch.left_to_aiter and not self.settings.over_aiter:
            return "left to AITER, unless MLAFUSE_OVER_AITER=1"
        return _first(self.launch.obstacles, fusion) or backend_refusal(
            self.gpu, self.settings.backend, self.kernels
        )

    def _missing_quantiser(self, pattern: Pattern) -> str | None:
        if pattern not in self.launch.quantisers:
            return f"{self.launch.host} has no {pattern} quant op on {self.gpu.architecture}"
        return None

    def _unproducible(self, quant: Quant) -> str | None:
        if not self.gpu.multiplies(quant):
            return f"{self.gpu.architecture} has no GEMM for {quant} input"
        if quant not in self.kernels.quants:
            return f"mlafuse has no norm kernel that emits {quant}"
        return None

    def _form_refusal(self, reader: Projection, width: int) -> str | None:
        """Why a norm of `width` cannot hand `reader` quantised input."""
        if reader.quant == Quant.NONE:
            return f"{reader.name} takes 16-bit input"
        if reader.quant == Quant.OTHER:
            return f"{reader.name} takes input that is neither FP8 nor FP4"
        if against := self._unproducible(reader.quant):
            return against
        if not reader.known:
            return f"{reader.name} runs on {reader.gemm}, which is unknown to mlafuse"
        if reader.accepts is None:
            return f"{reader.name} runs on {reader.gemm}, which takes no ready {reader.quant} input"
        if reader.accepts.quant != reader.quant:
            return (
                f"{reader.name} runs on {reader.gemm}, which takes only {reader.accepts.quant} "
                f"input, not {reader.quant}"
            )
        return norm_refusal(reader.name, width, reader.quant.span)

    def _norm(self, readers: Sequence[Projection], width: int) -> Decision:
        """The first reader decides the form; any other that differs gets a 16-bit copy."""
        lead = readers[0]
        if against := self._form_refusal(lead, width):
            return Decision(False, against)
        reason = f"{lead.name} runs on {lead.gemm}, which takes {lead.accepts}"
        for other in readers[1:]:
            if not shares_input(lead, other):
                reason += f"; {other.name} gets a 16-bit copy"
        return Decision(True, reason, lead.accepts)

    def _input_norm(self, layer: Layer) -> Decision:
        if not layer.inputs:
            return Decision(False, "no projection that mlafuse knows reads the input norm")
        verdict = self._norm(layer.inputs, layer.hidden_size)
        if verdict.emits and layer.mla is None and needs_hook(verdict.emits, self.launch):
            return Decision(False, "a layer without MLA is fused only by an FX pattern")
        return verdict

    def _plain_input_norm(self, layer: Layer) -> Decision:
        if not layer.inputs or any(each.gemm != PLAIN_GEMM for each in layer.inputs):
            return Decision(False, "the input projection is quantised")
        if not self.launch.compiled:
            return Decision(False, "uncompiled, the host has an add + norm kernel of its own")
        against = norm_refusal("hidden_size", layer.hidden_size, None)
        return Decision(not against, against or "the input projection is unquantised")

    def _attention(self, mla: Mla) -> dict[Fusion, Decision]:
        shape, layout = mla.shape, mla.cache.layout
        if mla.q_b_proj and shape.q_lora_rank:
            others = [mla.indexer.wq_b] if mla.indexer else []
            q_norm = self._norm([mla.q_b_proj, *others], shape.q_lora_rank)
        else:
            q_norm = Decision(False, "the model has no query latent")
        widths = shape.refusal()
        if isinstance(layout, CacheLayout):
            store = widths or layout.refusal(shape.kv_lora_rank, shape.qk_rope_head_dim)
        else:
            store = f"mlafuse does not write the {layout} cache layout"
        keys = widths or (None if shape.qk_rope_head_dim else "the keys have no RoPE part to join")
        decisions = {
            Fusion.Q_NORM_QUANT: q_norm,
            Fusion.ROPE_STORE: Decision(not store, store or f"the cache layout is {layout}"),
            Fusion.DECODE_QUERY: Decision(True, "the attention back end takes a prepared query"),
            Fusion.CONCAT_K: Decision(not keys, keys or "prefill builds keys for each head"),
        }
        if mla.indexer:
            heads = indexer.refusal(mla.indexer.head_dim, shape.qk_rope_head_dim)
            decisions[Fusion.INDEXER] = Decision(not heads, heads or "the layer selects tokens")
        return decisions

    def _projections(self, layer: Layer, mla: Mla) -> Decision:
        if not (mla.q_b_proj and layer.inputs):
            return Decision(False, "the model has no query latent")
        pair = layer.inputs[0], mla.q_b_proj
        quants = pair[0].quant, pair[1].quant
        facts = self.gpu.architecture, layer.dtype, layer.hidden_size, mla.shape, quants
        against = projections.refusal(*facts)
        for each in (it for it in pair if it.gemm != PLAIN_GEMM):
            if each.gemm not in self.launch.readable_gemms or not each.accepts:
                against = against or f"mlafuse does not read the weights of {each.gemm}"
        if backend_for(self.gpu, self.settings.backend, self.kernels) == Backend.TRITON:
            against = against or "only the native kernels include the projections"
        taken = f"decode batches of up to {projections.MAX_TOKENS} tokens"
        return Decision(not against, against or taken)


def _rests_on(fusion: Fusion, layer: Layer) -> list[Fusion]:
    """The fusions without which `fusion` cannot be had."""
    if fusion == Fusion.PROJECTIONS:
        q_b_proj = layer.mla and layer.mla.q_b_proj
        quantised = bool(q_b_proj and q_b_proj.quant != Quant.NONE)
        return [Fusion.DECODE_QUERY, *[Fusion.Q_NORM_QUANT] * quantised]
    return [Fusion.ROPE_STORE] if fusion == Fusion.DECODE_QUERY else []


def _pool(mla: Mla, store: Decision) -> dict[Fusion, Decision]:
    layout = mla.cache.layout
    gather = Decision(False, f"only the fp8 cache layout is converted, and this is {layout}")
    if layout == CacheLayout.FP8:
        gather = Decision(store.enabled, mla.shape.refusal() or "only live rows are converted")
    return {Fusion.STORE_KV: store, Fusion.GATHER_KV: gather}


def shares_input(lead: Projection, other: Projection) -> bool:
    """Whether `other` can read what is quantised for `lead`. A given scale is a layer's own."""
    same = (other.quant, other.accepts) == (lead.quant, lead.accepts)
    return same and lead.quant not in (Quant.FP8_STATIC, Quant.NVFP4)


def _first(obstacles: Sequence[Obstacle], fusion: Fusion) -> str | None:
    return next((each.reason for each in obstacles if fusion in each.fusions), None)
