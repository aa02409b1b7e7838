import logging

import pytest

from mlafuse import __version__
from mlafuse.errors import InputError, StartupError
from mlafuse.hosts.faults import Part
from mlafuse.settings import Settings

LOG = logging.getLogger("test_faults")


def read_a_renamed_attribute():
    return LOG.renamed


def test_a_part_warns_once_and_takes_no_further_step(caplog):
    part, steps = Part("fuses nothing", Settings(), LOG), []
    assert part.attempt(max, 1, 2) == 2
    assert [part.attempt(read_a_renamed_attribute) for _ in range(2)] == [None, None]
    part.attempt(steps.append, "later")
    assert steps == []
    reason = "'Logger' object has no attribute 'renamed'"
    assert caplog.messages == [f"mlafuse {__version__} fuses nothing: {reason}"]


def test_strict_refuses_to_start_instead():
    with pytest.raises(StartupError, match=r"MLAFUSE_STRICT=1, and a hook failed: .*'renamed'"):
        Part("fuses nothing", Settings(strict=True), LOG).attempt(read_a_renamed_attribute)


def test_a_refusal_of_ours_still_stops_the_host():
    def refuse():
        raise InputError("cutlass cannot run these experts")

    with pytest.raises(InputError):
        Part("has no MoE guard", Settings(), LOG).attempt(refuse)
