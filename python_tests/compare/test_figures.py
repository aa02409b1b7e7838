"""Distances, times and the verdict, from answers whose right values are known."""

import pytest
import torch
from pytest import approx

from mlafuse.compare import table
from mlafuse.compare.figures import compare
from mlafuse.compare.server import Answer, Step


def answer(*steps, arrivals_s=(0.5, 0.6, 0.9)):
    return [Answer([Step(max(top, key=top.get), top) for top in steps], list(arrivals_s))]


def shifted(by):
    return answer(*[{"a": -1 - by, "b": -2.3 - by}] * 3)


def compared(*, noise, difference, tolerance=0.0):
    stock = {1: shifted(0), 4: shifted(noise)}
    return compare(stock=stock, fused=stock | {1: shifted(difference)}, tolerance=tolerance)


@pytest.mark.parametrize(
    ("noise", "difference", "tolerance", "agree", "said"),
    [
        (0.25, 0.49, 0, True, "The limit is 0.5, 2 times that"),
        (0.25, 0.51, 0, False, "fused is 0.51 from stock, and stock is 0.25 from itself"),
        (0, 0.125, 0, False, "Stock shows no noise"),
        (0, 0.125, 0.25, True, "by --tolerance"),
        (0.25, 0, 0, True, "to the bit"),
    ],
)
def test_the_verdict(noise, difference, tolerance, agree, said):
    found = compared(noise=noise, difference=difference, tolerance=tolerance)
    assert (found.noise, found.difference, found.agree) == (
        approx(noise),
        approx(difference),
        agree,
    )
    assert said in table.summary(found)


@pytest.mark.parametrize(
    ("dtype", "largest", "resolution"),
    [(torch.bfloat16, 28, 2**-3), (torch.bfloat16, 3.5, 2**-6), (torch.float32, 28, 0)],
)
def test_the_logits_rounding_is_found_from_the_log_probabilities(dtype, largest, resolution):
    spread = torch.rand(32, 5, generator=torch.Generator().manual_seed(0))
    rows = (largest * (1 - spread / 3)).to(dtype).float().log_softmax(-1).tolist()
    answers = {1: answer(*(dict(zip("abcde", row, strict=True)) for row in rows))}
    found = compare(stock=answers, fused=answers, tolerance=0)
    assert (found.resolution, found.limit) == (resolution, resolution)


def test_nothing_is_compared_after_two_answers_part():
    same, tie = {"a": -1, "b": -2}, {"a": -1, "b": -1.5}
    stock = {1: answer(same, tie, {"x": -1})}
    fused = {1: answer(same, {"a": -1.5, "b": -1}, {"y": -100})}
    [batch] = compare(stock=stock, fused=fused, tolerance=0).batches
    assert (batch.compared_tokens, batch.difference) == (2, 0.25)


def test_a_token_that_one_server_does_not_list_counts_by_its_bound():
    stock, fused = ({1: answer({first: -1, second: -3})} for first, second in ("ab", "cd"))
    assert compare(stock=stock, fused=fused, tolerance=0).difference == 1


def test_times_are_to_the_first_token_and_between_the_others():
    times = compared(noise=0, difference=0).batches[0].fused
    assert (times.first_token_ms, times.per_token_ms) == (500, approx(200))
