"""Rounding passes the comparison with the host, and faults that hide in an average do not."""

import pytest
import torch

from mlafuse.formats import Quant
from mlafuse.prove.agreement import disagreement, tolerance
from mlafuse.prove.proof import activations

FP8 = tolerance([Quant.NONE, Quant.FP8_GROUP128])


def query(tokens=64):
    return activations(tokens, 128 * 64, torch.empty(0), seed=0).view(tokens, 128, 64)


def judged(got, want, allowed=FP8):
    return disagreement({"query": got}, {"query": want}, allowed)


def edited(index, factor):
    wrong = query()
    wrong[index] *= factor
    return wrong


@pytest.mark.parametrize("tokens", [0, 1, 64])
@pytest.mark.parametrize(
    ("dtype", "allowed"),
    [(torch.bfloat16, tolerance([Quant.NONE])), (torch.float8_e4m3fn, tolerance([], True))],
)
def test_two_ways_of_rounding_agree(tokens, dtype, allowed):
    one, other = ((query(tokens) * by).to(dtype).float() / by for by in (1, 1.37))
    assert judged(one, other, allowed) is None


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (edited(5, 0), "is off by"),
        (edited((slice(None), 77), 0), "is off by"),
        (edited((3, 3, 3), torch.nan), "is not finite"),
        (query() * 1.05, "is 1.050 times the host's"),
        (query().bfloat16(), "is torch.bfloat16"),
        (query(63), "[63, 128, 64]"),
    ],
    ids=["one token", "one head", "one NaN", "a scale", "dtype", "shape"],
)
def test_a_small_fault_is_seen(got, words):
    assert words in judged(got, query())


def test_a_write_where_the_host_makes_none_is_seen():
    assert "is off by" in judged(query(), edited(5, 0))
    assert "is off by" in judged(query(), query() * 0)


def test_we_may_saturate_where_the_host_overflows_but_something_must_be_left_to_compare():
    assert judged(query(), edited((3, 3, 3), torch.nan)) is None
    assert "cannot be judged" in judged(query(), query() * torch.nan)


def test_integers_must_be_equal_and_no_result_may_be_missing():
    assert judged(torch.tensor([1000]), torch.tensor([1001]))
    assert disagreement({}, {"query": query()}, FP8) == "it makes no query"
