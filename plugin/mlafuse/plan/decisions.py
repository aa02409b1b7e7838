"""The Plan: what logs, `explain`, adapters and tests all read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlafuse import __version__
from mlafuse.formats import Activation, CacheLayout, Quant
from mlafuse.hardware import Gpu
from mlafuse.model.layer import Attention, Layer, Mla
from mlafuse.plan.facts import Launch, Pattern
from mlafuse.settings import Backend


@dataclass(frozen=True)
class Decision:
    """A verdict and its reason. `emits` is what an enabled norm fusion hands its readers."""

    enabled: bool
    reason: str
    emits: Activation | None = None

    def as_json(self) -> dict[str, Any]:
        """The decision as plain data."""
        emits = {"emits": str(self.emits)} if self.emits else {}
        return {"enabled": self.enabled, "reason": self.reason, **emits}


@dataclass(frozen=True)
class LayerPlan:
    """A layer and the verdict on every fusion."""

    layer: Layer
    fusions: Mapping[str, Decision]

    def has(self, fusion: str) -> bool:
        """Whether the host has this fusion, and it is on in this layer."""
        return fusion in self.fusions and self.fusions[fusion].enabled

    def as_json(self) -> dict[str, Any]:
        """The layer's plan as plain data."""
        layer = self.layer
        return {
            "index": layer.index,
            "draft": layer.draft,
            "mla": layer.attention is not None,
            "input_projection": layer.inputs[0].name if layer.inputs else None,
            "input_quant": layer.inputs[0].quant if layer.inputs else Quant.NONE,
            "input_readers": {reader.name: reader.quant for reader in layer.inputs},
            "q_b_quant": layer.query_readers[0].quant if layer.query_readers else None,
            "fusions": {name: verdict.as_json() for name, verdict in self.fusions.items()},
        }


@dataclass(frozen=True)
class MoeChoice:
    """The back end for FP8 experts, and why each one before it was passed over."""

    selected: str | None
    rejected: Mapping[str, str]


@dataclass(frozen=True)
class Plan:
    """Every decision for one model on one GPU in one host. Draft layers come last."""

    gpu: Gpu
    launch: Launch
    backend: Backend | None  # None when no implementation of the ops can run
    layers: tuple[LayerPlan, ...]
    patterns: Mapping[Pattern, Decision]
    moe: MoeChoice | None = None
    by_pattern: frozenset[str] = frozenset()  # those that the FX patterns may do, in any layer
    # The ops that run on another back end than `backend`, as their kernels there missed a trial.
    fallbacks: Mapping[str, Backend] = field(default_factory=dict)

    @property
    def fuses_anything(self) -> bool:
        """Whether some layer has a fusion on."""
        return any(verdict.enabled for layer in self.layers for verdict in layer.fusions.values())

    @property
    def relevant(self) -> list[str]:
        """The host's fusions, but for those of the other kind of attention."""
        is_windowed = any(planned.layer.windowed for planned in self.layers)
        kinds = None, Attention.WINDOWED if is_windowed else Attention.MLA
        return [spec.name for spec in self.launch.fusions if spec.only_in in kinds]

    @property
    def enabled(self) -> frozenset[str]:
        """The fusions that are on in some layer, or for the FX patterns."""
        on = {
            name
            for planned in self.layers
            for name, verdict in planned.fusions.items()
            if verdict.enabled
        }
        return frozenset(on | self.by_pattern)

    def kv_cache(self) -> dict[str, Any]:
        """The first MLA layer's cache layout, and the bytes that a token takes in it."""
        blocks = (planned.layer.mla or planned.layer.windowed for planned in self.layers)
        if not (block := next(filter(None, blocks), None)):
            return {"layout": None, "reason": "the model has no MLA cache", "bytes_per_token": None}
        layout, size = block.cache.layout, None
        if isinstance(block, Mla) and isinstance(layout, CacheLayout):
            size = layout.row_bytes(block.shape.kv_lora_rank, block.shape.qk_rope_head_dim)
        return {"layout": layout, "reason": block.cache.reason, "bytes_per_token": size}

    def as_json(self) -> dict[str, Any]:
        """The plan as plain data."""
        moe = self.moe
        return {
            "version": __version__,
            "host": self.launch.host,
            "host_version": self.launch.version,
            "gpu": self.gpu.architecture,
            "fp8_dtype": self.gpu.fp8_dtype,
            "fp8_gemm": self.gpu.fp8_gemm,
            "backend": self.backend,
            **({"fallbacks": dict(self.fallbacks)} if self.fallbacks else {}),
            "layers": [layer.as_json() for layer in self.layers],
            "patterns": {name: verdict.as_json() for name, verdict in self.patterns.items()},
            "kv_cache": self.kv_cache(),
            "moe": {"selected": moe.selected, "rejected": dict(moe.rejected)} if moe else None,
        }
