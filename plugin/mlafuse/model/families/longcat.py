"""LongCat-Flash, whose layers have two attentions each."""

from mlafuse.model.families.base import Family

LONGCAT = Family(
    architectures=("LongcatFlashForCausalLM", "LongcatFlashNgramForCausalLM"),
    model_types=("longcat_flash", "longcat_flash_ngram"),
    depth="num_layers",
    attentions=("self_attn.0", "self_attn.1"),
)
