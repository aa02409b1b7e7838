"""The layer that is timed, and random inputs for it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, MlaShape, Quant
from mlafuse.formats.indexer import ROPE_WIDTH, TOKEN_BYTES, WIDTH
from mlafuse.formats.projections import BLOCK
from mlafuse.model.layer import Layer, Mlp
from mlafuse.runtime.readback import empty_cache
from mlafuse.runtime.scratch import Scratch, random_cache

EPS, PAGE = 1e-6, 64
_POSITIONS = 8192
_DECODE_TOKENS = 256
_SELECTED = 2048


@dataclass(frozen=True)
class Workload:
    """One rank's share of a bfloat16 layer."""

    hidden_size: int
    shape: MlaShape
    quant: Quant
    layout: CacheLayout
    index_heads: int | None
    fp8: torch.dtype
    device: torch.device
    projects: bool = False  # whether `decode_prologue` takes small batches
    mlp: Mlp | None = None  # the layer's experts, if `moe_block` takes them
    around: Mlp | None = None  # the same, if the fusions around the host's experts take them
    context: int = 0  # each request's rows, if `decode_attention` takes the layer
    selects: bool = False  # whether `sparse_attention` takes its prompts
    outputs: bool = False  # whether `linear` takes its o_proj
    layer: Layer | None = None  # as described, for the fusions that make their own inputs
    planned: frozenset[str] = frozenset()  # those of them that are on in it

    @cached_property
    def experts(self) -> list[Tensor]:
        """The routed experts' weights and scales. Batches share them, and choose different ones."""
        assert self.mlp
        return _block_fp8_mlp(self, self.mlp.experts)


def _block_fp8_mlp(work: Workload, *experts: int) -> list[Tensor]:
    assert work.mlp
    scratch, tensors = Scratch(work.device, torch.bfloat16, work.fp8), []
    for rows, columns in (2 * work.mlp.width, work.hidden_size), (work.hidden_size, work.mlp.width):
        blocks = *experts, rows // BLOCK, columns // BLOCK
        tensors.append(scratch.random(*experts, rows, columns, dtype=work.fp8))
        tensors.append(torch.full(blocks, columns**-0.5, device=work.device))
    return tensors


@dataclass(frozen=True)
class Inputs:
    """A layer's tensors for one batch. Each is made when first asked for, so ask before timing."""

    work: Workload
    tokens: int
    made: dict[str, Any] = field(default_factory=dict)  # what a peer prepares in its first call

    @property
    def decodes(self) -> bool:
        """Larger batches are taken for prefill, whose query is not absorbed."""
        return self.tokens <= _DECODE_TOKENS

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self.work.device, torch.bfloat16, self.work.fp8)

    def random(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        """Normal values. They are copied, as torch.compile would guard on the base of a view."""
        return self._scratch.random(*size, dtype=dtype).clone()

    @cached_property
    def hidden(self) -> tuple[Tensor, Tensor, Tensor]:
        """The input norm's input, weight and residual."""
        width = self.work.hidden_size
        return self.random(self.tokens, width), self.random(width), self.random(self.tokens, width)

    @cached_property
    def latents(self) -> Tensor:
        """What the A projection makes: the query's latent, the key's, and the key's RoPE part."""
        return self.random(self.tokens, sum(self.widths))

    @property
    def widths(self) -> list[int]:
        """Of the three parts of `latents`."""
        shape = self.work.shape
        return [shape.q_lora_rank or 0, shape.kv_lora_rank, shape.qk_rope_head_dim]

    @cached_property
    def norm_weights(self) -> tuple[Tensor, Tensor]:
        """The weights of the q norm and the kv norm."""
        return self.random(self.widths[0]), self.random(self.widths[1])

    @cached_property
    def query(self) -> Tensor:
        """[tokens, heads, nope + rope]"""
        shape = self.work.shape
        return self.random(self.tokens, shape.num_heads, shape.qk_nope_head_dim + self.widths[2])

    @cached_property
    def own_keys(self) -> Tensor:
        """Each head's part of prefill's keys, as it lies beside the values."""
        shape, nope = self.work.shape, self.work.shape.qk_nope_head_dim
        return self.random(self.tokens, shape.num_heads, nope + shape.v_head_dim)[..., :nope]

    @cached_property
    def w_uk(self) -> Tensor:
        """[heads, nope, latent]"""
        shape = self.work.shape
        return self.random(shape.num_heads, shape.qk_nope_head_dim, shape.kv_lora_rank)

    @cached_property
    def projections(self) -> tuple[Tensor, Tensor]:
        """The weights that make `latents` and `query`."""
        work, outputs = self.work, self.query[0].numel()
        dtype = torch.bfloat16 if work.quant == Quant.NONE else work.fp8
        first = self.random(sum(self.widths), work.hidden_size, dtype=dtype)
        return first, self.random(outputs, self.widths[0] or work.hidden_size, dtype=dtype)

    @cached_property
    def weight_scales(self) -> list[Tensor | None]:
        """For `projections`."""
        return [self._scales(weight) for weight in self.projections]

    def _scales(self, weight: Tensor) -> Tensor | None:
        """By block or by row."""
        (rows, columns), quant = weight.shape, self.work.quant
        size = (-(-rows // BLOCK), columns // BLOCK) if quant.group_size else (rows,)
        return None if quant == Quant.NONE else torch.ones(size, device=self.work.device)

    @cached_property
    def absorbed(self) -> tuple[Tensor, Tensor]:
        """Decode's query [tokens, heads, latent + rope], and W_UV [heads, latent, value]."""
        shape, (_, latent, rope) = self.work.shape, self.widths
        query = self.random(self.tokens, shape.num_heads, latent + rope)
        return query, self.random(shape.num_heads, shape.v_head_dim, latent).mT

    @cached_property
    def contexts(self) -> tuple[Tensor, Tensor, Tensor]:
        """A cache that is full of one request for each token, their table and their lengths."""
        work, pages = self.work, self.tokens * -(-self.work.context // PAGE)
        cache = random_cache(self._scratch, work.layout, pages=pages, page_size=PAGE)
        table = self._scratch.shuffled(pages).int().view(self.tokens, -1)
        return cache, table, table.new_full((self.tokens,), work.context)

    @cached_property
    def prompt(self) -> tuple[Tensor, Tensor, Tensor]:
        """One request's cache, its tokens' slots, and their bounds. It has `context` rows at least.

        Each token selects at random, so neighbours share fewer rows than a model's would.
        """
        work, rows = self.work, max(self.tokens, self.work.context)
        cache = random_cache(self._scratch, work.layout, pages=-(-rows // PAGE), page_size=PAGE)
        slots = torch.arange(max(rows, _SELECTED), device=work.device)
        chosen = []
        for ends in slots[rows - self.tokens : rows].split(_DECODE_TOKENS):
            draws = torch.rand(len(ends), len(slots), device=work.device)
            scores, best = draws.where(slots <= ends[:, None], -1).topk(_SELECTED)
            chosen.append(best.where(scores >= 0, -1).int())
        return cache, torch.cat(chosen), chosen[0].new_tensor([0, self.tokens])

    @cached_property
    def starts(self) -> Tensor:
        """Where the tokens of those requests start."""
        return torch.arange(self.tokens + 1, dtype=torch.int32, device=self.work.device)

    @cached_property
    def o_proj(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Its input, weights and scales."""
        work, width = self.work, self.work.shape.num_heads * self.work.shape.v_head_dim
        weight = self.random(work.hidden_size, width, dtype=self.projections[0].dtype)
        return self.random(self.tokens, width), weight, self._scales(weight)

    @cached_property
    def rotary(self) -> tuple[Tensor, Tensor]:
        """Positions, and the float32 table of cosines and sines."""
        positions = self._scratch.shuffled(_POSITIONS + self.tokens)[: self.tokens] % _POSITIONS
        return positions, self.random(_POSITIONS, self.widths[2], dtype=torch.float32)

    @cached_property
    def slots(self) -> Tensor:
        """Scattered over the cache, and never 0, which SGLang reserves."""
        slots = self.cache.shape[0] * PAGE
        return 1 + self._scratch.shuffled(slots - 1)[: self.tokens]

    @cached_property
    def cache(self) -> Tensor:
        """[pages, PAGE, row], with room for twice the batch."""
        work, pages = self.work, 2 + 2 * self.tokens // PAGE
        _, latent, rope = self.widths
        empty = empty_cache(work.layout, pages, PAGE, latent, rope, torch.bfloat16, work.fp8)
        return empty.to(work.device)

    @cached_property
    def live(self) -> tuple[Tensor, Tensor, Tensor]:
        """One request's table of single slots, the running sum of lengths, and a 16-bit cache."""
        starts = torch.tensor([0, self.tokens], dtype=torch.int32, device=self.work.device)
        return self.slots.int()[None], starts, torch.empty_like(self.cache, dtype=torch.bfloat16)

    @cached_property
    def page_table(self) -> tuple[Tensor, ...]:
        """`slots` for FlashInfer: one request's pages, their count, and each token's place."""
        pages = torch.arange(len(self.cache), dtype=torch.int32, device=self.work.device)
        places = self.slots.int()
        return pages, pages.new_tensor([0, len(pages)]), torch.zeros_like(places), places

    @cached_property
    def one(self) -> Tensor:
        """The scale of the cache and of the query."""
        return torch.ones(1, device=self.work.device)

    @cached_property
    def index(self) -> tuple[Tensor, ...]:
        """The indexer's query, key, head weights, norm weight and bias, RoPE table and cache."""
        heads, size = self.work.index_heads or 0, (len(self.cache), PAGE, TOKEN_BYTES)
        return (
            *(self.random(self.tokens, *shape) for shape in ((heads, WIDTH), (WIDTH,), (heads,))),
            *(self.random(WIDTH, dtype=torch.float32) for _ in range(2)),
            self.random(_POSITIONS, ROPE_WIDTH),
            torch.zeros(size, dtype=torch.uint8, device=self.work.device),
        )

    @cached_property
    def index_parts(self) -> tuple[Tensor, Tensor]:
        """The values and the scales of the indexer's cache, apart."""
        scales = torch.zeros(len(self.cache), PAGE, device=self.work.device)
        return scales.new_zeros(*scales.shape, WIDTH, dtype=self.work.fp8), scales

    @cached_property
    def routed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The MoE block's input, router and bias. Every batch routes in a way of its own."""
        work = self.work
        assert work.mlp
        rows = torch.randn(self.tokens + work.mlp.experts, work.hidden_size, device=work.device)
        x, router = rows[: self.tokens], rows[self.tokens :] * work.hidden_size**-0.5
        return x.bfloat16(), router.bfloat16(), rows.new_zeros(work.mlp.experts)

    @cached_property
    def shared_expert(self) -> list[Tensor]:
        """Its weights and scales."""
        return _block_fp8_mlp(self.work)

    @cached_property
    def gate_up(self) -> Tensor:
        """What the routed experts' first GEMM makes: a row for each token and chosen expert."""
        mlp = self.work.around
        assert mlp and mlp.routing
        return self.random(self.tokens * mlp.routing.top_k, 2 * mlp.width)

    @cached_property
    def expert_outputs(self) -> tuple[Tensor, Tensor]:
        """The routed experts' [tokens, top_k, hidden], and the shared expert's."""
        mlp, width = self.work.around, self.work.hidden_size
        assert mlp and mlp.routing
        return self.random(self.tokens, mlp.routing.top_k, width), self.random(self.tokens, width)

    @cached_property
    def only_expert(self) -> tuple[Tensor, Tensor]:
        """The gains and ids with which every token chooses expert 0."""
        gains = torch.ones(self.tokens, 1, device=self.work.device)
        return gains, torch.zeros_like(gains, dtype=torch.int32)


class Contender:
    """One implementation of the timed steps, which the fusions' `bench.py` files add to it."""

    def __init__(self, work: Workload) -> None:
        self.work = work
