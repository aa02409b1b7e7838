"""Decode steps through SGLang's real layer and back ends, posing as an H100.

PyTorch stands in for the back ends' kernels, and ours run on the CPU.
"""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import attention_kernels
import sglang_posing
from configs import model, write
from hosts.sglang.test_posing import SMALL, V32
from mlafuse.formats import CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch, random_cache
from mlafuse.settings import Backend, Settings
from posing import run_in_subprocess
from sglang_layer import PAGE, Rig

pytestmark = pytest.mark.sglang

OURS = frozenset({Fusion.DECODE_ATTENTION, Fusion.O_PROJ})
NEEDED = {Fusion.ROPE_STORE, Fusion.DECODE_QUERY, Fusion.GATHER_KV}
SETTINGS = Settings(backend=Backend.REFERENCE, disable=frozenset(Fusion) - OURS - NEEDED)
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Name: the back end, the cache's layout, and a sparse model's kernel.
LAUNCHES = {
    "fa3": ("fa3", CacheLayout.PLAIN, None),
    "fa3, FP8": ("fa3", CacheLayout.FP8, None),
    "flashmla, FP8": ("flashmla", CacheLayout.FP8, None),
    "sparse": ("dsa", CacheLayout.PLAIN, "fa3"),
    "sparse, FP8": ("dsa", CacheLayout.DS_MLA, "flashmla_kv"),
}
# Name: the forward mode, and each request's new tokens.
STEPS = {"decode": ("DECODE", 1), "verification": ("TARGET_VERIFY", 4)}
LENGTHS, PAGES, TOP_K = [70, 22], [[3, 1], [2, 0]], 64
# What the back ends read of themselves on the way to their kernel, with default settings.
UNSET = (
    *("kv_cache_is_mxfp8", "fa4_casts_fp8_kv", "fa_skip_kv_cache", "num_splits", "topk"),
    *("decode_num_splits", "_flashmla_kv_pad_q_in_place", "flashmla_kv_format"),
    "flashmla_prefill_token_packing",
)


class Layer(Rig):
    """The first layer, with the back end's own Python all the way to its kernel."""

    def __init__(self, folder, name):
        backend, self.layout, kernel = LAUNCHES[name]
        write(folder, model(**SMALL | HEADS | (V32 | {"index_topk": TOP_K} if kernel else {})))
        dtype = BF16 if self.layout == CacheLayout.PLAIN else FP8
        sglang_posing.start(
            attention_backend=backend,
            kv_cache_dtype="bfloat16" if dtype == BF16 else "fp8_e4m3",
            **({"dsa_decode_backend": kernel, "dsa_prefill_backend": kernel} if kernel else {}),
        )
        super().__init__(*sglang_posing.build(folder), backend, dtype)
        self.layer._use_min_latency_fused_a_gemm = False  # a CUDA kernel
        vars(self.backend).update(
            dict.fromkeys(UNSET, 0),
            **dict.fromkeys(("local_attn_builder", "hisparse_coordinator")),
            **{"fa_impl_ver": 3, "kv_cache_dtype_str": "fp8_e4m3", "use_fused_topk": True},
            **{"physical_page_size": PAGE, "dsa_kv_cache_store_fp8": dtype == FP8},
            **{"dsa_index_topk": TOP_K, "flashmla_kv_num_q_heads": 64},
            kv_cache_dim=self.pool.kv_cache_dim,
            dsa_topk_backend=SimpleNamespace(is_sgl_kernel=lambda: True),
            _use_mla_dcp=lambda: False,
        )

    @contextlib.contextmanager
    def _kernels(self):
        from sglang.kernels.ops.attention import flash_mla_interface

        fa3, host = attention_kernels.fa3_with_cache, sys.modules[self.host]
        with (
            super()._kernels(),
            patch.object(self.layer.o_proj, "forward", self._o_proj),
            patch.object(host, "flash_attn_with_kvcache", fa3, create=True),
            patch.object(self.backend, "flash_attn_with_kvcache", fa3, create=True),
            patch.multiple(
                flash_mla_interface,
                flash_mla_with_kvcache=attention_kernels.flash_mla,
                get_mla_metadata=lambda *_, **__: (None, None),
            ),
        ):
            yield

    def _o_proj(self, x):
        linear = self.layer.o_proj
        return linear.quant_method.apply(linear, x, bias=None), None

    def _prepare(self, mode, each):
        """Gives the back end its metadata. Returns the batch, and a sparse model's selection."""
        batch, starts = self.batch(mode), torch.arange(3).int() * each
        lengths, table = torch.tensor(LENGTHS).int(), torch.tensor(PAGES).int()
        owners = torch.arange(2).repeat_interleave(each)
        positions = torch.arange(2 * each) + (lengths - starts[1:])[owners]

        def slots(places):
            return table[owners[:, None], places // PAGE] * PAGE + places % PAGE

        batch.batch_size, batch.seq_lens, batch.positions = 2, lengths.long(), positions
        batch.out_cache_loc = slots(positions[:, None])[:, 0]
        chosen = positions[:, None] - torch.arange(TOP_K)
        counts, name = (chosen >= 0).sum(1).int(), self.runner.decode_attention_backend_str
        sums = torch.tensor([0, *LENGTHS]).cumsum(0).int()
        if name == "fa3":
            kind = sys.modules[self.host].FlashAttentionMetadata
            metadata = kind(lengths, each, max(LENGTHS), starts, sums, page_table=table)
        elif name == "flashmla":
            schedule = self.backend._call_get_mla_metadata(lengths)
            metadata = sys.modules[self.host].FlashMLADecodeMetadata(*schedule, table)
        else:
            metadata = SimpleNamespace(
                dsa_cache_seqlens_int32=counts,
                dsa_cu_seqlens_q=torch.arange(2 * each + 1).int(),
                dsa_cu_seqlens_k=None,
                dsa_max_seqlen_q=1,
                dcp_gathered_prefill=False,
                flashmla_metadata=SimpleNamespace(flashmla_metadata=None, num_splits=None),
            )
        self.backend.forward_metadata = metadata
        return batch, slots(chosen.clamp(min=0)).where(chosen >= 0, -1).int()

    def step(self, mode, each):
        """From the layer's normed input to o_proj's output."""
        from sglang.srt.layers.layer_boundary import AttentionInputs, get_attn_tp_context
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

        scratch, keys = Scratch(torch.device("cpu"), BF16, FP8), self.pool.get_key_buffer(0)
        rows = random_cache(scratch, self.layout, pages=len(keys), page_size=1)
        keys.view(torch.uint8).copy_(rows.view(torch.uint8))
        with torch.no_grad(), self._kernels(), forward_context(ForwardContext(self.backend)):
            batch, selection = self._prepare(mode, each)
            hidden = scratch.random(2 * each, self.layer.hidden_size)
            inputs = AttentionInputs(hidden, batch, self.layer.prepare_qkv_latent)
            get_attn_tp_context().set_attn_inputs(inputs)
            indexer = self.layer.indexer or self
            with patch.object(indexer, "forward", lambda **_: selection, create=True):
                self.layer.current_attention_backend = self.runner.decode_attention_backend_str
                state = self.layer.forward_absorb_prepare(batch.positions, hidden, batch, None)
                output = self.layer.forward_absorb_core(*state)
        return output[0] if isinstance(output, tuple) else output

    def reasons(self):
        verdicts = self.fuse(SETTINGS).layers[0].fusions
        return [verdicts[name].enabled or verdicts[name].reason for name in sorted(OURS)]


def served(folder, name):
    layer, found = Layer(folder, name), {}
    steps = {"decode": STEPS["decode"]} if "flashmla" in name else STEPS
    stock = {kind: layer.step(*step) for kind, step in steps.items()}
    with attention_kernels.our_kernels() as launched:
        found["reasons"] = layer.reasons()
        for kind, step in steps.items():
            launched.clear()
            with patch("mlafuse.ops.gather_kv") as gather:
                error = relative_error(layer.step(*step), stock[kind])
            found[kind] = {"error": error, "launches": launched + ["gather"] * gather.call_count}
    return found


def with_fault(folder, name, fault):
    with attention_kernels.planted(fault):
        return Layer(folder, name).reasons()


def with_capped_logits(folder):
    layer = Layer(folder, "fa3")
    layer.layer.attn_mqa.logit_cap = 30.0
    return layer.reasons()


def everything(folder):
    sglang_posing.pose_as("sm90")
    folders = (Path(folder, str(index)) for index in range(100))
    names = zip(attention_kernels.FAULTS, ("sparse", "fa3", "flashmla, FP8"), strict=True)
    return {
        "served": {name: served(next(folders), name) for name in LAUNCHES},
        "faults": {fault: with_fault(next(folders), name, fault) for fault, name in names},
        "capped": with_capped_logits(next(folders)),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_subprocess(everything, tmp_path_factory.mktemp("decode"))


@pytest.mark.parametrize("name", LAUNCHES)
def test_both_pass_the_proof_and_a_step_gives_the_hosts_output(found, name):
    served = found["served"][name]
    assert served["reasons"] == [True, True]
    for kind in ["decode"] if "flashmla" in name else STEPS:
        assert served[kind]["launches"] == ["decode_attention", "linear"], kind
        assert served[kind]["error"] < (0.06 if "flashmla" in name else 0.02), kind


@pytest.mark.parametrize("fault", attention_kernels.FAULTS)
def test_a_planted_fault_is_caught(found, fault):
    attention, o_proj = found["faults"][fault]
    assert attention.startswith("in the attention of layer 0") and "its values" in attention
    assert o_proj.startswith("in the o_proj of layer 0") and "its output" in o_proj


def test_another_kind_of_softmax_stays_with_the_host(found):
    assert found["capped"] == ["the layer's attention is not a plain causal softmax", True]
