"""`moe_block` and `mlp` in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from mlafuse.formats.moe import BLOCK, Routing, Scoring
from mlafuse.fusions.moe.call import Block, Mlp, Router


def dequantised(weight: Tensor, scale: Tensor) -> Tensor:
    """Block FP8 in float32."""
    blocks = weight.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    return blocks.mul_(scale[..., None, :, None]).view(weight.shape)


def _project(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return x.float() @ dequantised(weight, scale).mT


def _through(mlp: Mlp, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
    """Activations are never quantised. Those between the projections are rounded to 16 bits."""
    gate, up = _project(x, mlp.gate_up, mlp.gate_up_scale).chunk(2, -1)
    return _project((silu(gate) * up * gain).to(x.dtype), mlp.down, mlp.down_scale)


def _best(scores: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _scores(x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    logits = x.float() @ weight.float().T
    if routing.round_logits:
        logits = logits.to(x.dtype).float()
    return logits.sigmoid() if routing.scoring == Scoring.SIGMOID else softplus(logits).sqrt()


def _in_best_groups(biased: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The biased scores with -inf outside the chosen groups, and every group's merit."""
    groups = biased.unflatten(1, (routing.groups, -1))
    merits = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
    kept = torch.zeros_like(merits, dtype=torch.bool)
    kept.scatter_(1, _best(merits, routing.top_groups), True)
    return groups.where(kept[..., None], -torch.inf).flatten(1), merits


def margins(x: Tensor, weight: Tensor, bias: Tensor, routing: Routing) -> Tensor:
    """For each token, the least change in a score that would change its experts."""
    biased, merits = _in_best_groups(_scores(x, weight, routing) + bias, routing)

    def gap(scores: Tensor, count: int) -> Tensor:
        ranked = pad(scores, (0, 1), value=-torch.inf).topk(count + 1).values
        return ranked[:, -2] - ranked[:, -1]

    return torch.minimum(gap(biased, routing.top_k), gap(merits, routing.top_groups))


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts, the best first or as the table has them, and their outputs' gains."""
    routing, scores = router.routing, _scores(x, router.weight, router.routing)
    if router.by_id:
        table, token_ids = router.by_id
        ids = table[token_ids.clamp(0, len(table) - 1)].clamp(0, len(router.weight) - 1).long()
    else:
        assert router.bias is not None
        ids = _best(_in_best_groups(scores + router.bias, routing)[0], routing.top_k)
    gains = scores.gather(1, ids)
    if routing.renormalise:
        gains = gains / (gains.sum(1, keepdim=True) + 1e-20)
    return ids, gains * routing.scale


def finish(total: Tensor, ids: Tensor, router: Router) -> None:
    """Hand out the chosen experts. A padded row gets none, and a total of zero."""
    padded = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    if router.is_padding is not None:
        padded |= router.is_padding
    if router.real_tokens is not None:
        padded |= torch.arange(len(ids), device=ids.device) >= router.real_tokens.view(1)
    if router.by_id:
        table, token_ids = router.by_id
        padded |= (token_ids < 0) | (token_ids >= len(table))
    router.ids.copy_(ids.masked_fill(padded[:, None], -1))
    total.masked_fill_(padded[:, None], 0)


def _expert_rows(weight: Tensor, ids: Tensor) -> Tensor:
    return weight.view(torch.uint8)[ids].view(weight.dtype) if weight.itemsize == 1 else weight[ids]


def moe_block(call: Block) -> None:
    """The experts are summed in float32. A padded row chooses none, and gives zeros."""
    x, router = call.x, call.router
    total = _through(call.shared, x) if call.shared else torch.zeros_like(x, dtype=torch.float32)
    if router and call.routed:
        ids, gains = route(x, router)
        for token, chosen in enumerate(ids):
            experts = Mlp(*(_expert_rows(weight, chosen) for weight in call.routed))
            total[token] += _through(experts, x[token, None], gains[token, :, None, None]).sum(
                (0, 1)
            )
        finish(total, ids, router)
    call.out.copy_(total)
