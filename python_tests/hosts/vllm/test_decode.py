"""Decode steps through vLLM's real layers, back ends and metadata builders, posing as an H100.

PyTorch stands in for the back ends' kernels, and ours run on the CPU.
"""

from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch

import attention_kernels
import posing
import vllm_on_cpu
from mlafuse.formats import CacheLayout
from mlafuse.fusions import Fusion
from mlafuse.prove.edits import Edits
from mlafuse.runtime.readback import relative_error
from mlafuse.runtime.scratch import Scratch, random_cache
from mlafuse.settings import Backend, Settings

pytestmark = pytest.mark.vllm

OURS = frozenset({Fusion.DECODE_ATTENTION, Fusion.O_PROJ})
SETTINGS = Settings(backend=Backend.REFERENCE, disable=frozenset({Fusion.DENSE_MLP}))
FP8 = {"kv_cache_dtype": "fp8"}
SPARSE = {"index_n_heads": 8, "index_topk": 128, "index_topk_pattern": "FS"}
# Name: the model, its weights, changes to its config, engine arguments, and the back end.
LAUNCHES = {
    "16 bits": ("deepseek", "bf16", {}, {}, "FLASH_ATTN_MLA"),
    "FP8": ("deepseek", "block", {}, FP8 | {"linear_backend": "cutlass"}, "FLASHMLA"),
    "sparse": ("glm", "bf16", SPARSE, {}, "FLASH_ATTN_MLA_SPARSE"),
    "sparse FP8": ("glm", "bf16", SPARSE, FP8, "FLASHMLA_SPARSE"),
}
# Name: each request's new tokens, and whether attention and o_proj are then ours.
# With None, only sparse attention is.
STEPS = {
    "decode": ([1, 1, 1], [True, True]),
    "speculation": ([6, 6, 6], [True, True]),
    "past the fused projections": ([11, 11, 11], [None, False]),
    "many tokens": ([22, 22, 22], [False, False]),
}
FP8_TYPE = torch.float8_e4m3fn
LENGTHS, PAGES = [70, 22, 128], [[5, 2], [0, 9], [1, 4]]


def _convert(owners, table, positions, BLOCK_SIZE, return_valid_counts=False, **given):
    places = positions.clamp(min=0)
    slots = table[owners[:, None], places // BLOCK_SIZE] * BLOCK_SIZE + places % BLOCK_SIZE
    slots, counts = slots.where(positions >= 0, -1), (positions >= 0).sum(1).int()
    if given.get("out") is not None:
        given["out"].copy_(slots)
    if given.get("valid_counts_out") is not None:
        given["valid_counts_out"].copy_(counts)
    return (slots, counts) if return_valid_counts else slots


def _join(nope, rope, out):
    out[:, : nope.shape[1]] = torch.cat([nope, rope], -1)


def stand_in():
    from vllm.model_executor.layers.attention import sparse_mla_attention
    from vllm.v1.attention.backends.mla import (
        flashattn_mla,
        flashattn_mla_sparse,
        flashmla,
        flashmla_sparse,
        index_group,
        sparse_utils,
    )

    patch("vllm._custom_ops.concat_mla_q", _join).start()
    kernels = {
        "flash_attn_varlen_func": attention_kernels.fa3_varlen,
        "flash_mla_with_kvcache": attention_kernels.flash_mla,
        "flash_mla_with_kvcache_fp8": attention_kernels.flash_mla,
        "get_scheduler_metadata": lambda **_: None,
        "get_mla_metadata_dense_fp8": lambda *_: (None, None),
        "triton_convert_req_index_to_global_index": _convert,
        "num_compute_units": lambda *_: 132,
        "current_stream": MagicMock,
    }
    dense, sparse = (flashattn_mla, flashmla), (flashattn_mla_sparse, flashmla_sparse)
    for module in *dense, *sparse, index_group, sparse_utils, sparse_mla_attention:
        vars(module).update({name: kernels[name] for name in kernels.keys() & vars(module)})


def load(folder, name, **larger):
    shape, weights, own, arguments, _ = LAUNCHES[name]
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 80, "block_size": 64} | larger
    config, model = vllm_on_cpu.load(folder, shape, weights, 2, own, **sizes | arguments)
    for layer in attention_layers(model):
        if group := getattr(layer.impl, "index_group", None):  # The CPU has no streams or events.
            group.side_stream = group.logical_topk_ready = group.physical_topk_ready = MagicMock()
    return config, model


def attention_layers(model):
    from mlafuse.hosts.vllm import describe

    return [describe.attention_of(decoder) for decoder in model.model.layers]


def batch_of(config, layer, tokens, lengths, pages):
    """The metadata from the back end's own builder, and the positions and slots."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    table, lengths = torch.tensor(pages).int(), torch.tensor(lengths).int()
    starts = torch.tensor([0, *tokens]).cumsum(0).int()
    owners = torch.arange(3).repeat_interleave(torch.tensor(tokens))
    positions = torch.arange(sum(tokens)) + (lengths - starts[1:])[owners]
    slots = table[owners, positions // 64].long() * 64 + positions % 64
    common = CommonAttentionMetadata(
        **dict.fromkeys(("query_start_loc", "query_start_loc_cpu"), starts),
        **dict.fromkeys(("seq_lens", "seq_lens_cpu_upper_bound"), lengths),
        num_reqs=3,
        num_actual_tokens=sum(tokens),
        max_query_len=max(tokens),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=slots,
    )
    spec, kind = layer.get_kv_cache_config(config).spec, layer.attn_backend.get_builder_cls()
    by_token = patch.object(type(common), "token_to_req_indices", return_value=owners.int())
    with posing.building(config, "cpu"), by_token:
        builder = kind(spec, [layer.layer_name], config, vllm_on_cpu.CPU)
        return builder.build(0, common), positions, slots


def step(config, model, tokens, lengths=LENGTHS, pages=PAGES):
    """Each layer's output for the same input, and the connector's calls around our ops'."""
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.models.deepseek_v32 import attention as sparse

    layers, scratch = attention_layers(model), Scratch(vllm_on_cpu.CPU, torch.bfloat16, FP8_TYPE)
    metadata, positions, slots = batch_of(config, layers[0], tokens, lengths, pages)
    layout = {"fp8": CacheLayout.FP8, "auto": CacheLayout.PLAIN}.get(layers[0].kv_cache_dtype)

    def select(*_, **__):
        """Every other position, the newest first."""
        chosen = positions[:, None] - 2 * torch.arange(128)
        layers[0].topk_indices_buffer[: len(chosen)] = chosen.clamp(min=-1)

    all_slots, outputs = {}, []
    with vllm_on_cpu.connector() as calls, Edits() as edits:
        for module in sparse, sparse_attn_indexer:
            edits.set(module, sparse_attn_indexer=select)
        for layer in layers:
            cache = random_cache(scratch, layout or CacheLayout.DS_MLA, pages=10, page_size=64)
            edits.set(layer, kv_cache=cache.view(torch.uint8) if cache.itemsize == 1 else cache)
            all_slots[layer.layer_name] = slots
            if indexer := getattr(layer, "indexer", None):
                edits.set(indexer.k_cache, kv_cache=torch.zeros(10, 64, 132, dtype=torch.uint8))
                all_slots[indexer.k_cache.prefix] = slots
        every = dict.fromkeys(all_slots, metadata)
        with set_forward_context(every, config, slot_mapping=all_slots):
            for decoder in model.model.layers:
                hidden = decoder.input_layernorm(scratch.random(sum(tokens), 2048))
                extra = {} if layers[0].impl.is_sparse else {"llama_4_scaling": None}
                outputs.append(decoder.self_attn(positions, hidden, **extra))
    return torch.stack(outputs), calls


def served(folder, name):
    config, model = load(folder, name)
    found = {"backend": attention_layers(model)[0].attn_backend.get_name()}
    for layer in attention_layers(model):
        layer._k_scale.fill_(0.75), layer._q_scale.fill_(0.25)
    with vllm_on_cpu.serving(config):
        stock = {kind: step(config, model, tokens) for kind, (tokens, _) in STEPS.items()}
        with attention_kernels.our_kernels() as launched:
            with patch.object(config.scheduler_config, "max_num_batched_tokens", 2):  # for speed
                found["fused"] = vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config, SETTINGS))
            for kind, (tokens, _) in STEPS.items():
                launched.clear()
                (got, calls), (want, stock_calls) = step(config, model, tokens), stock[kind]
                found[kind] = {
                    "error": relative_error(got, want),
                    "connector": calls == stock_calls and len(calls),
                    "launches": [launched.count(op) for op in ("decode_attention", "linear")],
                }
    return found


def reasons(config, model, layer=1):
    # Other tests prove the prologue, which is slow here.
    with (
        vllm_on_cpu.serving(config),
        patch("mlafuse.hosts.vllm.cases.layers.cases", return_value=[]),
    ):
        fused = vllm_on_cpu.fused(vllm_on_cpu.fuse(model, config, SETTINGS), layer)
    return [fused[Fusion.DECODE_ATTENTION], fused[Fusion.O_PROJ]]


def with_faults(folder, name):
    loaded, found = load(folder, name), {}
    for fault in attention_kernels.FAULTS:
        with attention_kernels.planted(fault):
            found[fault] = reasons(*loaded)
    return found


def beside_another_plugin(folder):
    """It wraps the attention of the layer that reuses a selection, and the first's o_proj."""
    config, model = load(folder, "sparse")
    first, second = attention_layers(model)
    second.impl.forward_mqa = lambda *given: type(second.impl).forward_mqa(second.impl, *given)
    first.o_proj.register_forward_hook(lambda *_: None)
    return reasons(config, model, layer=0)


def traced(folder):
    """The graphs of o_proj on one of two ranks, and its all-reduces in two batches."""
    from vllm.distributed import GroupCoordinator
    from vllm.forward_context import set_forward_context

    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config, model = vllm_on_cpu.load(folder, changes=heads, tensor_parallel_size=2)
    linear, graphs = model.model.layers[0].self_attn.o_proj, []
    with patch.object(GroupCoordinator, "all_reduce", side_effect=lambda x: x) as reduce:
        assert reasons(config, model, layer=0) == [True, True] and not reduce.call_count
        with vllm_on_cpu.serving(config), set_forward_context(None, config):
            batches = [torch.randn(tokens, 512).bfloat16() for tokens in (2, 70)]
            shapes = [list(linear(x)[0].shape) for x in batches]
            linear.reduce_results = False
            with torch.compiler.set_stance("default"):
                compiled = torch.compile(
                    lambda x: linear(x)[0],
                    backend=lambda graph, _: graphs.append(graph.code) or graph,
                    fullgraph=True,
                    dynamic=True,
                )
                assert all(torch.equal(compiled(x), linear(x)[0]) for x in batches)
    return {"graphs": graphs, "shapes": shapes, "all-reduces": reduce.call_count}


def everything(folder):
    posing.pose_as_cuda(90)
    stand_in()
    folders = (Path(folder, str(index)) for index in range(100))
    return {
        "served": {name: served(next(folders), name) for name in LAUNCHES},
        "faults": {name: with_faults(next(folders), name) for name in ("FP8", "sparse")},
        "another plugin": beside_another_plugin(next(folders)),
        "traced": traced(next(folders)),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decode")
    return posing.run_in_subprocess(everything, folder, env={"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize("name", LAUNCHES)
def test_both_pass_the_proof_on_the_back_end_that_vllm_chose(found, name):
    served = found["served"][name]
    assert served["backend"] == LAUNCHES[name][-1]
    assert [served["fused"][fusion] for fusion in (*OURS, Fusion.PROJECTIONS)] == [True] * 3
    assert (served["fused"][Fusion.INDEX_PROJECTIONS] is True) == ("sparse" in name)


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_step_gives_the_hosts_output_between_the_same_waits_and_saves(found, name, kind):
    step = found["served"][name][kind]
    attends, projects = STEPS[kind][1]
    attends = "sparse" in name if attends is None else attends
    assert step["launches"] == [2 * attends, 2 * projects]
    assert step["connector"] == 4
    assert step["error"] < (0.1 if name == "FP8" else 0.02)


@pytest.mark.parametrize("fault", attention_kernels.FAULTS)
@pytest.mark.parametrize("name", ["FP8", "sparse"])
def test_a_planted_fault_is_caught(found, name, fault):
    attention, o_proj = found["faults"][name][fault]
    assert attention.startswith("in the attention of layer 0") and "its values" in attention
    assert o_proj.startswith("in the o_proj of layer 0") and "its output" in o_proj


def test_a_layer_that_keeps_the_hosts_attention_keeps_it_for_all(found):
    attention, o_proj = found["another plugin"]
    assert attention == "it must be on in all layers, and is off in 1"
    assert "has hooked RowParallelLinear" in o_proj


def test_o_proj_is_one_op_for_every_batch_and_its_all_reduce_stays_the_hosts(found):
    (graph,) = found["traced"]["graphs"]
    assert "vllm_o_proj" in graph
    assert found["traced"]["shapes"] == [[2, 2048], [70, 2048]]
    assert found["traced"]["all-reduces"] == 2
