"""The operator's settings, read from the environment."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from mlafuse.errors import unknown

_TRUTH = {"1": True, "true": True, "0": False, "false": False}
# The hosts' own names for the FP8 MoE back ends that can be denied.
MOE_BACKENDS = (
    "aiter",
    "cutlass",
    "deep_gemm",
    "flashinfer_cutlass",
    "flashinfer_trtllm",
    "flashinfer_trtllm_routed",
    "hpc",
    "hpc_ops",
    "humming",
    "marlin",
    "triton",
)


class Fusion(StrEnum):
    """The fusions, by the names that logs, plans and MLAFUSE_DISABLE use."""

    INPUT_NORM_QUANT = "input_norm_quant"
    INPUT_NORM = "input_norm"
    Q_NORM_QUANT = "q_norm_quant"
    ROPE_STORE = "rope_store"
    DECODE_QUERY = "decode_query"
    CONCAT_K = "concat_k"
    INDEXER = "indexer"
    PROJECTIONS = "projections"
    # Only where the host has a pool: see Launch.
    STORE_KV = "store_kv"
    GATHER_KV = "gather_kv"


class Backend(StrEnum):
    """Which implementation of the ops runs."""

    AUTO = "auto"
    NATIVE = "native"
    TRITON = "triton"
    REFERENCE = "reference"


@dataclass(frozen=True)
class Settings:
    """One field for each MLAFUSE_ variable."""

    enable: bool = False
    disable: frozenset[Fusion] = frozenset()
    backend: Backend = Backend.AUTO
    strict: bool = False
    deny_moe: frozenset[str] = frozenset()
    over_aiter: bool = False
    plan_file: str = ""

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        """Parse every setting; an unknown value raises InputError."""
        disabled = _several(environ, "MLAFUSE_DISABLE", [*Fusion, "all"])
        return cls(
            enable=enabled_by_environment(environ),
            disable=frozenset(Fusion if "all" in disabled else map(Fusion, disabled)),
            backend=Backend(_one(environ, "MLAFUSE_BACKEND", Backend, Backend.AUTO)),
            strict=_TRUTH[_one(environ, "MLAFUSE_STRICT", _TRUTH, "0")],
            deny_moe=frozenset(_several(environ, "MLAFUSE_DENY_MOE", MOE_BACKENDS)),
            over_aiter=_TRUTH[_one(environ, "MLAFUSE_OVER_AITER", _TRUTH, "0")],
            plan_file=environ.get("MLAFUSE_PLAN_FILE", ""),
        )


def enabled_by_environment(environ: Mapping[str, str] = os.environ) -> bool:
    """MLAFUSE_ENABLE alone: a host that does not use mlafuse ignores the other settings."""
    return _TRUTH[_one(environ, "MLAFUSE_ENABLE", _TRUTH, "0")]


def truth(name: str, value: object) -> bool:
    """A switch, given as a boolean or spelt as in the environment."""
    return _TRUTH[_checked(name, str(value), _TRUTH)]


def _checked(variable: str, text: str, valid: Iterable[str]) -> str:
    value = text.strip().lower()
    if value not in list(valid):
        raise unknown(variable, text.strip(), valid)
    return value


def _one(environ: Mapping[str, str], variable: str, valid: Iterable[str], default: str) -> str:
    return _checked(variable, environ.get(variable, "").strip() or default, valid)


def _several(environ: Mapping[str, str], variable: str, valid: Iterable[str]) -> list[str]:
    items = environ.get(variable, "").split(",")
    return [_checked(variable, item, valid) for item in items if item.strip()]
