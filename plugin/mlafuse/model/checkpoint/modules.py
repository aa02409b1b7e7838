"""The modules of a layer, under the names that checkpoints and hosts give them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mlafuse.model.checkpoint.indexers import has_indexer, index_head_dim
from mlafuse.model.checkpoint.model import Model

O_PROJ = "o_proj"


@dataclass(frozen=True)
class Module:
    """A linear layer or a layer's experts, as a host builds it."""

    name: str  # in plans
    built: str  # in the host
    parts: tuple[str, ...]  # in the checkpoint, before the host fuses them
    parents: tuple[str, ...]  # the spellings of its parent's path that the host knows
    aliases: tuple[str, ...]  # those that only checkpoints use
    shape: tuple[int, int] = (0, 0)  # outputs and inputs on one rank

    @property
    def is_experts(self) -> bool:
        """Whether this stands for routed experts; `parts` is then the first expert."""
        return self.name == "experts"

    @property
    def path(self) -> str:
        """The host's full name for the module."""
        return f"{self.parents[0]}.{self.built}"

    def spellings(self, leaf: str, aliases: bool = True) -> list[str]:
        """The full names of `leaf`, which is `built` or one of `parts`."""
        return [f"{parent}.{leaf}" for parent in self.parents + (self.aliases if aliases else ())]


@dataclass(frozen=True)
class LayerModules:
    """The modules of one decoder layer that a plan depends on."""

    index: int
    draft: bool
    inputs: tuple[Module, ...]  # empty in a linear attention layer
    q_b_proj: Module | None
    experts: Module | None
    wq_b: Module | None = None  # the indexer's, if the layer has one


def layer_modules(
    model: Model, renamed: Mapping[str, str], ranks: int = 1
) -> Iterator[LayerModules]:
    """Every layer, drafts last, split over `ranks` tensor-parallel ranks.

    `renamed` has the host's own names for modules. A layer with two attentions comes twice.
    """
    for index in range(model.layers + model.draft_layers):
        for attention in model.family.attentions:
            layer, linear = (
                _Layer(model, renamed, index, attention),
                index in model.linear_attention,
            )
            inputs, q_b_proj = ((), None) if linear else layer.attention(ranks)
            experts = layer.experts() if index in model.expert_layers else None
            draft = index >= model.layers
            yield LayerModules(index, draft, inputs, q_b_proj, experts, layer.wq_b())


def attention_module(model: Model, index: int, name: str) -> Module:
    """Any other linear layer of layer `index`'s first attention, without its shape."""
    return _Layer(model, {}, index, model.family.attentions[0])._linear(name, 0, 0)


def wq_b_module(model: Model, index: int) -> Module | None:
    """The query projection of layer `index`'s indexer, if it has one."""
    return _Layer(model, {}, index, model.family.attentions[0]).wq_b()


def o_proj_module(model: Model, index: int, *, inputs: int) -> Module:
    """The output projection of layer `index`'s first attention, with so many inputs on a rank."""
    layer = _Layer(model, {}, index, model.family.attentions[0])
    return layer._linear(O_PROJ, model.hidden_size, inputs)


def mlp_modules(model: Model, index: int, *, width: int, shared: bool) -> tuple[Module, Module]:
    """The two linear layers of layer `index`'s dense MLP, or of its `shared` expert."""
    family, hidden = model.family, model.hidden_size
    parent = f"{family.moe}.shared_experts" if shared else family.moe
    paths = _Layer(model, {}, index, family.attentions[0])._paths(parent)
    return (
        Module("gate_up_proj", "gate_up_proj", family.expert[:2], *paths, (2 * width, hidden)),
        Module("down_proj", "down_proj", family.expert[2:], *paths, (hidden, width)),
    )


@dataclass(frozen=True)
class _Layer:
    model: Model
    renamed: Mapping[str, str]
    index: int
    attention_name: str

    def attention(self, ranks: int) -> tuple[tuple[Module, ...], Module | None]:
        model, shape = self.model, self.model.mla
        heads, hidden = model.num_heads // ranks, model.hidden_size
        if shape is None:
            kv_heads = model.config["num_key_value_heads"].number(model.num_heads)
            width = model.config["head_dim"].number(hidden // model.num_heads)
            outputs = (heads + 2 * max(kv_heads // ranks, 1)) * width
            return (self._linear("qkv_proj", outputs, hidden, "q_proj", "k_proj", "v_proj"),), None
        query = heads * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
        latent, rank = shape.kv_lora_rank + shape.qk_rope_head_dim, shape.q_lora_rank
        if not rank:
            q_proj = self._linear("q_proj", query, hidden)
            return (q_proj, self._linear("kv_a_proj_with_mqa", latent, hidden)), None
        name, *parts = model.family.a_proj
        fused = self._linear(name, rank + latent, hidden, *parts)
        return (fused,), self._linear(model.family.q_b_proj, query, rank)

    def wq_b(self) -> Module | None:
        model, config = self.model, self.model.config
        if not model.family.sparse or not has_indexer(config, self.index):
            return None
        heads = config["index_n_heads"].number(model.family.index_heads)
        shape = heads * index_head_dim(config), config["q_lora_rank"].number()
        return Module("wq_b", "wq_b", ("wq_b",), *self._paths("self_attn.indexer"), shape)

    def experts(self) -> Module:
        family = self.model.family
        parts = tuple(f"experts.0.{leaf}" for leaf in family.expert)
        return Module("experts", "experts", parts, *self._paths(family.moe))

    def _linear(self, name: str, outputs: int, inputs: int, *parts: str) -> Module:
        parents, aliases = self._paths(self.attention_name)
        if stored := self.model.family.stored_attention:
            parents += self._paths(stored)[0]
        built = self.renamed.get(name, name)
        return Module(name, built, parts or (name,), parents, aliases, (outputs, inputs))

    def _paths(self, child: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        model, tail = self.model, f"layers.{self.index}.{child}"
        if model.family.bare_paths:
            draft = self.index - model.layers
            return (f"model.{tail}", f"mtp.{draft}.{child}" if draft >= 0 else tail), ()
        if model.wrapped:
            known = (f"language_model.model.{tail}", f"language_model.{tail}")
            return known, (f"model.{tail}", f"model.language_model.{tail}")
        return (f"model.{tail}",), ()
