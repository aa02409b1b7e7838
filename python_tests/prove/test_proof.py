"""Who is blamed for a miss, what is left hooked, and what the other ranks hear of it."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mlafuse.errors import StartupError
from mlafuse.formats.batches import BATCHES
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.fusions import Fusion
from mlafuse.hosts.faults import Part
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Launch
from mlafuse.prove import startup
from mlafuse.prove.proof import Case, Kinds
from mlafuse.runtime import backends
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess
from prove.test_startup import layer, machine

LOG, CPU = logging.getLogger(__name__), torch.device("cpu")


class Hooks:
    """A model that each fusion marks, and whose result is doubled if all of `wrong` are on."""

    def __init__(self, *wrong):
        self.model, self.wrong = SimpleNamespace(), set(wrong)

    def cases(self, plan):
        yield Case("layer 0", frozenset(Fusion), 0.01, self.run)

    def run(self):
        doubled = self.wrong and self.wrong <= vars(self.model).keys()
        return {"output": torch.full((1, 4), 2.0 if doubled else 1.0)}

    def apply(self, plan, edits):
        edits.set(self.model, **dict.fromkeys(plan.enabled, True))


def fuse(hooks, changed=(), groups=(), settings=None, **options):
    """The fusions that are on, which must be just those that have marked the model."""
    with machine(CPU, native=backends.REFERENCE):
        plan = startup.fuse(
            [layer()],
            Launch("vllm", FUSIONS, compiled=False, version="1.2.3"),
            hooks,
            changed=changed,
            moe=None,
            settings=replace(settings or Settings(), backend=Backend.REFERENCE, **options),
            device=CPU,
            log=LOG,
            groups=groups,
        )
    assert vars(hooks.model).keys() == plan.enabled
    assert plan.as_json()["host_version"] == "1.2.3"
    return set(plan.enabled)


@pytest.mark.parametrize(
    ("wrong", "lost"),
    [
        ([Fusion.CONCAT_K], {"concat_k"}),
        ([Fusion.Q_NORM_QUANT], {"q_norm_quant"}),
        ([Fusion.DECODE_QUERY], {"decode_query"}),
        ([Fusion.INPUT_NORM_QUANT, Fusion.CONCAT_K], {"concat_k"}),
    ],
)
def test_a_miss_costs_the_fusion_that_causes_it(caplog, wrong, lost):
    assert fuse(Hooks()) - fuse(Hooks(*wrong)) == lost
    reason = "in layer 0, its output is off by 100.0% of the host's"
    assert caplog.messages == [f"mlafuse stands {wrong[-1]} down: {reason}"]


def test_strict_stops_at_a_miss_and_leaves_no_hook():
    hooks = Hooks(Fusion.CONCAT_K)
    with pytest.raises(StartupError, match="MLAFUSE_STRICT=1, and concat_k missed: in layer 0"):
        fuse(hooks, strict=True)
    assert vars(hooks.model) == {}


@pytest.mark.parametrize("step", ["cases", "run", "apply"])
def test_nothing_is_fused_without_a_proof(caplog, step):
    hooks = Hooks()
    setattr(hooks, step, lambda *_: {}["renamed"])
    assert fuse(hooks) == set()
    assert "raised KeyError: 'renamed'" in caplog.text


def test_a_changed_seam_stands_its_fusions_down_whatever_the_settings(caplog):
    changed = [Obstacle("host.concat is not the code", frozenset({Fusion.CONCAT_K}))]
    assert fuse(Hooks()) - fuse(Hooks(), changed, over_aiter=True) == {"concat_k"}
    assert caplog.messages == ["mlafuse stands concat_k down: host.concat is not the code"]
    with pytest.raises(StartupError, match=r"host\.concat is not the code"):
        fuse(Hooks(), changed, strict=True)
    assert fuse(Hooks(), changed, strict=True, disable=frozenset({Fusion.CONCAT_K}))


def test_disabling_all_fuses_nothing_even_in_strict_mode(monkeypatch, caplog):
    monkeypatch.setenv("MLAFUSE_DISABLE", "all")
    assert fuse(Hooks(), settings=Settings.from_environment(Fusion), strict=True) == set()
    assert caplog.messages == []


def test_a_kinds_first_layer_gets_every_batch_and_the_rest_both_ways_through_their_weights():
    kinds = Kinds()
    first, (small, large), other = (kinds.batches(kind) for kind in "aab")
    assert first == other == BATCHES
    assert small <= MAX_TOKENS < large


def _one_rank(rank, store):
    """Each kind of trouble arises on rank 1 alone."""
    torch.distributed.init_process_group("gloo", Path(store).as_uri(), world_size=2, rank=rank)
    groups, everything = [torch.distributed.group.WORLD], fuse(Hooks())
    changed = [Obstacle("changed", frozenset({Fusion.DECODE_QUERY}))] * rank
    part = Part("fuses nothing", Settings(), LOG)
    return {
        "miss": sorted(everything - fuse(Hooks(*[Fusion.CONCAT_K] * rank), groups=groups)),
        "seam": sorted(everything - fuse(Hooks(), changed, groups)),
        "described": part.attempt_together(groups, lambda: 1 / (1 - rank)),
        "failure": part.failure,
    }


def test_every_rank_stands_down_for_one(tmp_path):
    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(run_in_subprocess, _one_rank, it, tmp_path / "s") for it in range(2)]
    expected = {"miss": ["concat_k"], "seam": ["decode_query"], "described": None}
    expected["failure"] = "on rank 1, division by zero"
    assert [future.result() for future in ranks] == [expected] * 2
