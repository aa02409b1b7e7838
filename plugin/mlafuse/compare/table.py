"""A comparison as text for a person."""

from mlafuse.compare.figures import NOISE_FACTOR, Comparison

_HEADER = (
    "                   log-probabilities     ms per token     ms to first token\n"
    "batch   tokens   difference     noise    stock    fused      stock    fused"
)


def summary(found: Comparison) -> str:
    """The verdict, and what it rests on."""
    if not found.difference:
        return "The answers agree to the bit. Does the fused server's log say that it fuses?"
    verdict = "The answers agree" if found.agree else "THE ANSWERS DIFFER"
    grounds = {
        found.resolution: "one step of the logits' 16-bit rounding",
        NOISE_FACTOR * found.noise: f"{NOISE_FACTOR:g} times that",
    }
    text = (
        f"{verdict}: fused is {found.difference:.2g} from stock, and stock is {found.noise:.2g} "
        f"from itself between batch sizes. The limit is {found.limit:.2g}, "
        f"{grounds.get(found.limit, 'by --tolerance')}."
    )
    if not (found.agree or found.noise):
        text += " Stock shows no noise to judge by: try larger --batch-sizes, or set --tolerance."
    return text


def rows(found: Comparison) -> str:
    """A row for each batch size."""
    lines = [
        f"{batch.size:5}{batch.compared_tokens:9}{batch.difference:13.5f}"
        f"{'' if batch.noise is None else f'{batch.noise:.5f}':>10}"
        f"{batch.stock.per_token_ms:9.2f}{batch.fused.per_token_ms:9.2f}"
        f"{batch.stock.first_token_ms:11.1f}{batch.fused.first_token_ms:9.1f}"
        for batch in found.batches
    ]
    return "\n".join([_HEADER, *lines])
