"""Prefill steps through SGLang's real sparse layer and back end, posing as an H100.

PyTorch stands in for the back end's kernels, and ours run on the CPU.
"""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import attention_kernels
import sglang_posing
from hosts.sglang import test_decode
from hosts.sglang.test_decode import TOP_K
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess
from sglang_layer import PAGE

pytestmark = pytest.mark.sglang

NEEDED = {Fusion.ROPE_STORE, Fusion.DECODE_QUERY, Fusion.SPARSE_ATTENTION}
SETTINGS = Settings(backend=Backend.REFERENCE, disable=frozenset(Fusion) - NEEDED)
KERNELS = {"sparse": "flashmla_sparse", "sparse, FP8": "flashmla_kv"}
LENGTHS, PAGES = [70, 128], [[3, 1], [2, 4]]  # SGLang keeps page 0 for padding.
# Name: the forward mode, each request's new tokens, and whether the batch is ours.
STEPS = {
    "a chunk and a prompt": ("EXTEND", 64, True),
    "too few tokens": ("EXTEND", 63, False),
}


class Layer(test_decode.Layer):
    def __init__(self, folder, name):
        super().__init__(folder, name)
        vars(self.backend).update(
            dsa_prefill_impl=KERNELS[name],
            sparse_prefill_small_heads=False,
            flashmla_sparse_head_padding=64,
        )

    @contextlib.contextmanager
    def _kernels(self):
        host = attention_kernels.flash_mla_sparse
        with super()._kernels(), patch.object(self.backend, "_call_flash_mla_sparse_fwd", host):
            yield

    def _prepare(self, mode, each):
        batch, starts = self.batch(mode), torch.arange(3).int() * each
        lengths, table = torch.tensor(LENGTHS).int(), torch.tensor(PAGES).int()
        owners = torch.arange(2).repeat_interleave(each)
        positions = torch.arange(2 * each) + (lengths - starts[1:])[owners]
        chosen = positions[:, None] - 2 * torch.arange(TOP_K)
        slots = table[owners[:, None], chosen.clamp(min=0) // PAGE] * PAGE + chosen % PAGE
        batch.batch_size, batch.seq_lens, batch.positions = 2, lengths.long(), positions
        batch.out_cache_loc = slots[:, 0].contiguous()
        self.backend.forward_metadata = SimpleNamespace(
            dsa_cache_seqlens_int32=(chosen >= 0).sum(1).int(),
            cu_seqlens_q=starts,
            max_seq_len_q=each,
            dcp_gathered_prefill=False,
            flashmla_metadata=SimpleNamespace(flashmla_metadata=None, num_splits=None),
        )
        return batch, slots.where(chosen >= 0, -1).int()

    def reason(self):
        verdict = self.fuse(SETTINGS).layers[0].fusions[Fusion.SPARSE_ATTENTION]
        return verdict.enabled or verdict.reason


def served(folder, name):
    layer = Layer(folder, name)
    stock = {kind: layer.step(*STEPS[kind][:2]) for kind in STEPS}
    found = {"reason": layer.reason()}
    with attention_kernels.our_kernels() as launched:
        for kind, want in stock.items():
            launched.clear()
            error = relative_error(layer.step(*STEPS[kind][:2]), want)
            found[kind] = {"error": error, "launches": list(launched)}
    return found


def with_fault(folder, fault):
    with attention_kernels.planted_in_prefill(fault):
        layer = Layer(folder, "sparse")
        return [layer.reason(), "forward_extend" in vars(layer.backend)]


def on_a_copy_of_the_pool(folder):
    """With this kernel and an FP8 pool, a selection holds no slots."""
    layer = Layer(folder, "sparse, FP8")
    assert layer.reason() is True
    layer.backend.dsa_prefill_impl = "flashmla_sparse"
    unread = torch.zeros(128, layer.layer.num_local_heads, 512)
    with (
        patch.object(type(layer.backend), "forward_extend", return_value=unread.bfloat16()) as host,
        attention_kernels.our_kernels() as launched,
    ):
        layer.step("EXTEND", 64)
    return [host.call_count, launched]


def everything(folder):
    sglang_posing.pose_as("sm90")
    folders = (Path(folder, str(index)) for index in range(100))
    return {
        "served": {name: served(next(folders), name) for name in KERNELS},
        "faults": {it: with_fault(next(folders), it) for it in attention_kernels.PREFILL_FAULTS},
        "copy": on_a_copy_of_the_pool(next(folders)),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_subprocess(everything, tmp_path_factory.mktemp("prefill"))


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("name", KERNELS)
def test_it_passes_the_proof_and_a_step_gives_the_hosts_output(found, name, kind):
    served = found["served"][name]
    assert served["reason"] is True
    assert served[kind]["launches"] == ["sparse_attention"] * STEPS[kind][2]
    assert served[kind]["error"] < 0.02


@pytest.mark.parametrize("fault", attention_kernels.PREFILL_FAULTS)
def test_a_planted_fault_is_caught_and_the_hook_withdrawn(found, fault):
    reason, hooked = found["faults"][fault]
    assert reason.startswith("in the prefill of layer 0") and not hooked


def test_a_selection_that_holds_no_slots_stays_with_the_host(found):
    assert found["copy"] == [1, []]
