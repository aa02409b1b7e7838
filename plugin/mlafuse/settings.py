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
    disable: frozenset[str] = frozenset()
    preview: frozenset[str] = frozenset()
    backend: Backend = Backend.AUTO
    strict: bool = False
    deny_moe: frozenset[str] = frozenset()
    over_aiter: bool = False
    plan_file: str = ""

    @classmethod
    def from_environment(
        cls, fusions: Iterable[str], environ: Mapping[str, str] = os.environ
    ) -> "Settings":
        """Parse every setting, given the names of all fusions. Unknown values raise InputError."""
        names = list(fusions)

        def named(variable: str) -> frozenset[str]:
            given = _several(environ, variable, [*names, "all"])
            return frozenset(names if "all" in given else given)

        return cls(
            enable=enabled_by_environment(environ),
            disable=named("MLAFUSE_DISABLE"),
            preview=named("MLAFUSE_PREVIEW"),
            backend=backend_by_environment(environ),
            strict=_TRUTH[_one(environ, "MLAFUSE_STRICT", _TRUTH, "0")],
            deny_moe=frozenset(_several(environ, "MLAFUSE_DENY_MOE", MOE_BACKENDS)),
            over_aiter=_TRUTH[_one(environ, "MLAFUSE_OVER_AITER", _TRUTH, "0")],
            plan_file=environ.get("MLAFUSE_PLAN_FILE", ""),
        )


def enabled_by_environment(environ: Mapping[str, str] = os.environ) -> bool:
    """MLAFUSE_ENABLE alone: a host that does not use mlafuse ignores the other settings."""
    return _TRUTH[_one(environ, "MLAFUSE_ENABLE", _TRUTH, "0")]


def backend_by_environment(environ: Mapping[str, str] = os.environ) -> Backend:
    """MLAFUSE_BACKEND alone, which is the only setting that the ops heed."""
    return Backend(_one(environ, "MLAFUSE_BACKEND", Backend, Backend.AUTO))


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
