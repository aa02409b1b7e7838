"""The list of model families, which the adapters and `explain` share."""

from mlafuse.formats import MlaShape
from mlafuse.model.families.base import Family, mla_shape
from mlafuse.model.families.deepseek import DEEPSEEK, DEEPSEEK_SPARSE
from mlafuse.model.families.deepseek_v4 import DEEPSEEK_V4
from mlafuse.model.families.glm import GLM_LITE, GLM_SPARSE
from mlafuse.model.families.glm_next import GLM_NEXT
from mlafuse.model.families.kimi_linear import KIMI_LINEAR
from mlafuse.model.families.ling import LING
from mlafuse.model.families.llama import LLAMA, MIXTRAL
from mlafuse.model.families.longcat import LONGCAT
from mlafuse.model.families.minicpm3 import MINICPM3
from mlafuse.model.fields import Field

_FAMILIES = (
    DEEPSEEK,
    DEEPSEEK_SPARSE,
    DEEPSEEK_V4,
    GLM_LITE,
    GLM_NEXT,
    GLM_SPARSE,
    KIMI_LINEAR,
    LING,
    LLAMA,
    LONGCAT,
    MINICPM3,
    MIXTRAL,
)


def _shape_if_any(config: Field, heads: int) -> MlaShape | None:
    return mla_shape(config, heads) if config["kv_lora_rank"] else None


UNKNOWN = Family(architectures=(), model_types=(), shape=_shape_if_any)


def family_of(name: str) -> Family:
    """The family of an architecture or a model type."""
    known = (family for family in _FAMILIES if name in family.architectures + family.model_types)
    return next(known, UNKNOWN)
