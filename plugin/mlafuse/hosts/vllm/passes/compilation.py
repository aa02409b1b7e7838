"""Puts our FX pass into vLLM's pipeline, and our plan into its compile-cache key."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

import mlafuse
from mlafuse.formats import Activation, Quant
from mlafuse.fusions import Fusion
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.vllm.blocks import projections
from mlafuse.hosts.vllm.passes import add_norm, experts, norm_quant, quantisers
from mlafuse.hosts.vllm.passes.graphs import before_reshapes, output, value
from mlafuse.plan import Plan
from mlafuse.prove.edits import Edits
from mlafuse.settings import Settings

_LOG = logging.getLogger("vllm.mlafuse")
# vLLM hashes all of `additional_config`, and hands the same config to its pass manager.
_KEY = "mlafuse_plan"
_SIXTEEN_BITS = Activation(Quant.NONE)


class AllowedNorm(NamedTuple):
    """A kind of norm that the pass may fuse, since the proof against the host has run it."""

    fusion: str
    width: int
    form: str


def q_rank(config: Any) -> int | None:
    """The width by which the pass tells the q norm from others."""
    return getattr(config.model_config.hf_text_config, "q_lora_rank", None)


def record(
    configs: Sequence[Any],
    plan: Plan,
    settings: Settings,
    allowed: Collection[AllowedNorm],
    edits: Edits,
) -> None:
    """Tell the compiler about `plan`, before anything is compiled. The engine's config is first."""
    norms = [[str(norm.fusion), norm.width, norm.form] for norm in sorted(allowed)]
    facts = [mlafuse.__version__, plan.as_json(), dataclasses.asdict(settings), norms]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=sorted).encode())
    # A build from other sources may carry the same version.
    for source in sorted(Path(mlafuse.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    entry = {"digest": digest.hexdigest(), "allowed": norms, "q_lora_rank": q_rank(configs[0])}
    for config in configs:
        edits.set(config, additional_config={**config.additional_config, _KEY: entry})


def allowed_norms(config: Any) -> list[AllowedNorm]:
    """What `record` has written to `config`, if anything."""
    allowed = config.additional_config.get(_KEY, {}).get("allowed", ())
    return [AllowedNorm(*fields) for fields in allowed]


@dataclasses.dataclass(eq=False)
class NormQuantPass(InductorPass):
    """Our rewrites, over vLLM's ops. The fields are those that `record` writes."""

    digest: str
    allowed: list[list[Any]]  # the fields of each AllowedNorm
    q_lora_rank: int | None

    def uuid(self) -> str:
        """Inductor's own cache key."""
        return self.digest

    def __call__(self, graph: fx.Graph) -> None:
        count = projections.fold_norms(graph, _norms(graph))
        norms = {norm.normed: norm for norm in _norms(graph)}
        found = [
            quantiser
            for quantiser in quantisers.find(graph)
            if (norm := norms.get(before_reshapes(quantiser.x)))
            and self._allows(self._fusion(norm), norm, quantiser.form)
        ]
        count += norm_quant.fuse(graph, norms.values(), [*found, *experts.find(graph)])
        plain = [
            norm for norm in _norms(graph) if self._allows(Fusion.INPUT_NORM, norm, _SIXTEEN_BITS)
        ]
        small_batch_gemm = getattr(torch.ops.vllm, "min_latency_fused_qkv_a_proj", None)
        count += add_norm.fuse(graph, plain, [small_batch_gemm.default] if small_batch_gemm else [])
        _LOG.debug("mlafuse: the FX pass took %d norms in a graph", count)

    def _allows(self, fusion: Fusion, norm: norm_quant.Norm, form: Activation) -> bool:
        width = value(norm.x).shape[-1]
        return isinstance(width, int) and [fusion, width, str(form)] in self.allowed

    def _fusion(self, norm: norm_quant.Norm) -> Fusion:
        is_latent = norm.residual is None and value(norm.x).shape[-1] == self.q_lora_rank
        return Fusion.Q_NORM_QUANT if is_latent else Fusion.INPUT_NORM_QUANT


def _norms(graph: fx.Graph) -> Iterator[norm_quant.Norm]:
    """The norms that have a weight and span their whole row."""
    for node in graph.nodes:
        if node.target is torch.ops.vllm_ir.rms_norm.default:
            x, weight, eps, *variance_size = node.args
            residual, normed, total = None, node, None
        elif node.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
            x, residual, weight, eps, *variance_size = node.args
            normed, total = output(node, 0), output(node, 1)
        else:
            continue
        if weight and normed and isinstance(eps, float) and not (node.kwargs or any(variance_size)):
            yield norm_quant.Norm(node, x, residual, weight, eps, normed, total)


def _adding_our_pass(configure: Function) -> Function:
    def configure_with_our_pass(self: Any, config: Any) -> None:
        configure(self, config)
        extra = config.additional_config
        if isinstance(extra, dict) and _KEY in extra:
            # Ahead of the host's norm + quant pass. Its all-reduce fusion comes before both.
            rivals = [
                type(host_pass).__name__.endswith("RMSNormQuantFusionPass")
                for host_pass in self.passes
            ]
            self.passes.insert([*rivals, True].index(True), NormQuantPass(**extra[_KEY]))

    return configure_with_our_pass


PATCH = Patch(PostGradPassManager, "configure", ("self", "config"), _adding_our_pass)
