"""The list of fusions. All about one is in its folder, and only `spec.py` there needs no torch."""

import importlib
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from mlafuse.fusions.attention import spec as attention_spec
from mlafuse.fusions.concat_k import spec as concat_k_spec
from mlafuse.fusions.gather_kv import spec as gather_kv_spec
from mlafuse.fusions.grouped_output import spec as grouped_output_spec
from mlafuse.fusions.hyper import spec as hyper_spec
from mlafuse.fusions.indexer import spec as indexer_spec
from mlafuse.fusions.linear import spec as linear_spec
from mlafuse.fusions.moe import spec as moe_spec
from mlafuse.fusions.moe_4bit import spec as moe_4bit_spec
from mlafuse.fusions.moe_sum import spec as moe_sum_spec
from mlafuse.fusions.norm_quant import spec as norm_quant_spec
from mlafuse.fusions.prefill import spec as prefill_spec
from mlafuse.fusions.projections import spec as projections_spec
from mlafuse.fusions.rope_store import spec as rope_store_spec
from mlafuse.fusions.silu_quant import spec as silu_quant_spec
from mlafuse.fusions.store_kv import spec as store_kv_spec
from mlafuse.fusions.window_attention import spec as window_attention_spec
from mlafuse.fusions.window_projections import spec as window_projections_spec
from mlafuse.model.layer import Attention
from mlafuse.plan.spec import Spec


class Fusion(StrEnum):
    """Each member is a fusion's name, and carries its spec. It follows those that it needs."""

    spec: Spec

    def __new__(cls, spec: Spec) -> "Fusion":
        member = str.__new__(cls, spec.name)
        member._value_, member.spec = spec.name, spec
        return member

    HYPER_CONNECTION = hyper_spec.HYPER_CONNECTION
    WINDOW_PROJECTIONS = window_projections_spec.WINDOW_PROJECTIONS
    INPUT_NORM_QUANT = norm_quant_spec.INPUT_NORM_QUANT
    INPUT_NORM = norm_quant_spec.INPUT_NORM
    Q_NORM_QUANT = norm_quant_spec.Q_NORM_QUANT
    ROPE_STORE = rope_store_spec.ROPE_STORE
    DECODE_QUERY = rope_store_spec.DECODE_QUERY
    CONCAT_K = concat_k_spec.CONCAT_K
    INDEXER = indexer_spec.INDEXER
    PROJECTIONS = projections_spec.PROJECTIONS
    INDEX_PROJECTIONS = projections_spec.INDEX_PROJECTIONS
    STORE_KV = store_kv_spec.STORE_KV
    GATHER_KV = gather_kv_spec.GATHER_KV
    DECODE_ATTENTION = attention_spec.DECODE_ATTENTION
    SPARSE_ATTENTION = prefill_spec.SPARSE_ATTENTION
    O_PROJ = linear_spec.O_PROJ
    WINDOW_ATTENTION = window_attention_spec.WINDOW_ATTENTION
    GROUPED_OUTPUT = grouped_output_spec.GROUPED_OUTPUT
    MOE_BLOCK = moe_spec.MOE_BLOCK
    INT4_MOE_BLOCK = moe_4bit_spec.INT4_MOE_BLOCK
    MXFP4_MOE_BLOCK = moe_4bit_spec.MXFP4_MOE_BLOCK
    DENSE_MLP = moe_spec.DENSE_MLP
    MOE_NORM_QUANT = norm_quant_spec.MOE_NORM_QUANT
    MOE_SILU_QUANT = silu_quant_spec.MOE_SILU_QUANT
    MOE_SUM = moe_sum_spec.MOE_SUM


AROUND_ATTENTION = frozenset({Fusion.ROPE_STORE, Fusion.DECODE_QUERY})
AROUND_EXPERTS = frozenset({Fusion.MOE_NORM_QUANT, Fusion.MOE_SILU_QUANT, Fusion.MOE_SUM})
OF_EXPERTS = AROUND_EXPERTS | {Fusion.MOE_BLOCK, Fusion.INT4_MOE_BLOCK, Fusion.MXFP4_MOE_BLOCK}
AFTER_ATTENTION = OF_EXPERTS | {Fusion.DENSE_MLP}
ATTENTION = frozenset({Fusion.DECODE_ATTENTION, Fusion.SPARSE_ATTENTION})
WINDOWED = frozenset(fusion for fusion in Fusion if fusion.spec.only_in == Attention.WINDOWED)
PROLOGUE = frozenset(Fusion) - AFTER_ATTENTION - ATTENTION - WINDOWED - {Fusion.O_PROJ}


def specs(*fusions: Fusion) -> tuple[Spec, ...]:
    """The specs of `fusions`, in the order of the list."""
    return tuple(fusion.spec for fusion in Fusion if fusion in fusions)


def modules(name: str, fusions: Iterable[Fusion] = Fusion) -> list[Any]:
    """The module of this name from the folder of each of `fusions`."""
    folders = dict.fromkeys(fusion.spec.folder for fusion in fusions)
    return [importlib.import_module(f"{__name__}.{folder}.{name}") for folder in folders]
