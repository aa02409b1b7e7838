"""The index over a list's entries changes no answer, and no entry can stall it."""

import fnmatch

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from configs import compressed, model, names, quants
from mlafuse.errors import InputError
from mlafuse.model.checkpoint import patterns
from mlafuse.model.checkpoint.patterns import Patterns, Style
from mlafuse.model.fields import Field

WHERE = Field("config.json", "ignore", None)
NAMES = ["a.b", "ab.1.c", "b", "a.12.ab", "c.c.a", "a"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=600)


def spelt_from(*tokens):
    return st.lists(st.sampled_from(tokens), max_size=7).map("".join)


@seeded
@given(
    spelt_from(*"abc1.|?*+()^$", r"\.", ".*", "(?:", "(?i)A", "[ab]", "[|(]", "{0}", r"\d", r"\(")
)
def test_a_regex_matches_what_it_would_without_the_index(source):
    try:
        expected = [bool(regex.match(source, name)) for name in NAMES]
    except regex.error:
        with pytest.raises(InputError, match="bad pattern"):
            Patterns(WHERE, [f"re:{source}"], Style.REGEX)
    else:
        indexed = Patterns(WHERE, [f"re:{source}"], Style.REGEX)
        assert [indexed.first([name]) is not None for name in NAMES] == expected


@seeded
@given(spelt_from(*"abc1.*?[]!", "[ab]"))
def test_a_glob_matches_what_it_would_without_the_index(glob):
    indexed = Patterns(WHERE, [glob], Style.GLOB)
    expected = [fnmatch.fnmatchcase(name, glob) for name in NAMES]
    assert [indexed.first([name]) is not None for name in NAMES] == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (r"(.|..|.)*[!#]", "takes too long"),
        ("a{4000000000}", "repeats are too large"),
        ("((a{999}){999}){999}", "repeats are too large"),
        ("(" * 40 + "a" + ")+" * 40, "repeats are too large"),
        ("(?x)(a{ 9999 }) { 9999 }", "verbose"),
        ("(" * 3000 + ")" * 3000, "bad pattern"),
        ("a" * 10_000, "longer than"),
        ("model(", "missing \\)"),
    ],
    ids=lambda value: value[:20],
)
def test_a_ruinous_regex_is_refused_by_name(source, cause):
    with pytest.raises(InputError, match=f"config.json: quantization_config.ignore: .*{cause}"):
        quants(model(compressed("token", ignore=[f"re:{source}"])))


def test_thousands_of_regexes_are_not_all_compiled(monkeypatch):
    compiled, compile_bounded = [], patterns.compile_bounded
    monkeypatch.setattr(
        patterns, "compile_bounded", lambda s: compiled.append(s) or compile_bounded(s)
    )
    experts = [rf"re:.*\.{i}\.mlp\.experts\.{j}\.(up|down)" for i in range(6) for j in range(2000)]
    ignore = [*experts, *(f"re:{name}" for name in names(4, ".*"))]
    found = quants(model(compressed("token", ignore=ignore)))
    assert [index for index, each in enumerate(found) if each == "none"] == [4]
    assert len(compiled) < 300
