"""What changes a fingerprint, and which fusions a changed seam costs."""

import importlib
import json

import pytest

from mlafuse.fusions import Fusion
from mlafuse.hosts.fingerprints import fingerprint
from mlafuse.hosts.seams import Host, Seam

SOURCE = '''\
from elsewhere import helper
LIMIT = 16

class Layer(Base):
    @waits
    def forward(self, x, skip=False):
        """Docs."""
        label = f"layer {self.index:>{LIMIT}} of " f"{x!r}" "."
        return helper(x, 1e-6) if x else 'none'

    def other(self):
        return 1
'''
FORWARD = "host.layers:Layer.forward"
HARMLESS = {
    "a comment": ("        return helper", "        # Why.\n        return helper"),
    "a docstring": ('"""Docs."""', '"""Other docs."""'),
    "no docstring": ('        """Docs."""\n', ""),
    "line breaks": ("helper(x, 1e-6)", "helper(\n    x,\n    0.000001,\n)"),
    "quotes": ("'none'", '(u"no" "ne")'),
    "how an f-string is cut": ('of " f"{x!r}" "."', 'of {x!r}."'),
    "Windows line ends": ("\n", "\r\n"),
    "a byte-order mark": ("from elsewhere", "\ufefffrom elsewhere"),
    "another method": ("return 1", "return 2"),
    "its place in the file": ("LIMIT = 16", "LIMIT = 16\n\n\nOTHER = 1"),
}
CHANGES = {
    "a constant": ("1e-6", "1e-5"),
    "a default": ("skip=False", "skip=0"),
    "a parameter": ("skip=False", "skip=False, name=None"),
    "no decorator": ("    @waits\n", ""),
    "another decorator": ("@waits", "@saves\n    @waits"),
    "the class's base": ("(Base)", "(Mixin, Base)"),
    "the class's decorator": ("class Layer", "@compiled\nclass Layer"),
    "rebound in the class": ("    def other", "    forward = traced(forward)\n\n    def other"),
    "rebound later": ("return 1\n", "return 1\n\nif FAST:\n    Layer.forward = fast\n"),
}


def package(root, source=SOURCE):
    (root / "host").mkdir(parents=True, exist_ok=True)
    (root / "host/layers.py").write_bytes(source.encode())
    return root / "host"


def after(root, old, new, symbol=FORWARD):
    assert old in SOURCE
    return fingerprint(package(root, SOURCE.replace(old, new)), symbol)


def test_a_fingerprint_is_the_same_in_every_python(tmp_path):
    assert fingerprint(package(tmp_path), FORWARD) == "29e8fac38b25c32d"


@pytest.mark.parametrize("edit", HARMLESS | CHANGES)
def test_only_what_can_change_behaviour_counts(tmp_path, edit):
    before = fingerprint(package(tmp_path), FORWARD)
    assert (after(tmp_path, *(HARMLESS | CHANGES)[edit]) == before) == (edit in HARMLESS)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("LIMIT", "16", "32"), ("helper", "where", "how")]
)
def test_constants_and_imports_have_one_too(tmp_path, name, old, new):
    before = fingerprint(package(tmp_path), f"host.layers:{name}")
    assert None is not before != after(tmp_path, old, new, f"host.layers:{name}")


@pytest.mark.parametrize("symbol", ["host.layers:Layer.gone", "host.layers:forward", "host.gone:f"])
def test_what_is_absent_has_none(tmp_path, symbol):
    assert fingerprint(package(tmp_path), symbol) is None


def differing(root, releases, installed, not_in=(), in_use=False):
    """The symbols that differ in each seam, with these releases recorded."""
    seams = [
        Seam(frozenset({Fusion.ROPE_STORE}), {"host.layers": ["Layer.forward", "LIMIT"]}),
        Seam(frozenset({Fusion.CONCAT_K}), {"host.layers": ["Layer.other", "Layer.store"]}),
    ]
    seams[0] = Seam(seams[0].fusions, seams[0].code, not_in=not_in)
    host = Host("host", seams, root / "record.json")
    known = {name: host.installed(seams, package(root, text)) for name, text in releases.items()}
    host.record.write_text(json.dumps(known))
    found = host.differences(seams, package(root, installed), in_use=in_use)
    return {min(seam.fusions): [it.split(":")[1] for it in symbols] for seam, _, symbols in found}


def test_a_change_costs_only_its_own_seam(tmp_path):
    assert differing(tmp_path, {"1": SOURCE}, SOURCE) == {}
    changed = SOURCE.replace("1e-6", "1e-5")
    assert differing(tmp_path, {"1": SOURCE}, changed) == {"rope_store": ["Layer.forward"]}


def test_a_new_override_is_a_change(tmp_path):
    changed = SOURCE + "\n    def store(self): ...\n"
    assert differing(tmp_path, {"1": SOURCE}, changed) == {"concat_k": ["Layer.store"]}


def test_a_seam_must_be_one_releases_as_a_whole(tmp_path):
    mixed = SOURCE.replace("1e-6", "1e-5")
    releases = {"1": SOURCE, "2": mixed.replace("16", "32")}
    assert [differing(tmp_path, releases, release) for release in releases.values()] == [{}, {}]
    assert list(differing(tmp_path, releases, mixed)) == ["rope_store"]
    assert list(differing(tmp_path, releases, SOURCE, not_in=("1",))) == ["rope_store"]


def test_code_that_has_moved_is_not_taken_for_a_release_without_it(tmp_path):
    releases = {"1": "", "2": SOURCE}
    assert differing(tmp_path, releases, "") == {}
    assert list(differing(tmp_path, releases, "", in_use=True)) == ["rope_store", "concat_k"]


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_every_release_is_recorded_for_the_present_seams(name):
    host = importlib.import_module(f"mlafuse.hosts.{name}.seams").HOST
    for release, known in host.recorded().items():
        seams = [seam for seam in host.seams if release not in seam.not_in]
        assert known.keys() == {symbol for seam in seams for symbol in seam.symbols}
    found = {symbol for known in host.recorded().values() for symbol in known if known[symbol]}
    assert all(found.intersection(seam.symbols) for seam in host.seams)
