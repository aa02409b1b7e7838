"""The whole benchmark, from its command line to its files, in each host's engine on the CPU."""

import tarfile
from dataclasses import replace

import pytest

import measure
from whole_step import results
from whole_step.launches import HOSTS
from whole_step.ranks import RANKS, Rank

LAYERS = 2
PREFIX = 128  # a whole number of either host's pages
SMALL = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 256,
    "intermediate_size": 8 * 256,
    "moe_intermediate_size": 8 * 128,
    "num_attention_heads": 8 * 16,
    "num_key_value_heads": 8 * 16,
    "q_lora_rank": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 8 * 256,
}


def rehearse(host, *, driver, config, arguments, environment, draft_tokens, folder, monkeypatch):
    """Only the stock engine has the draft model, so that two engines cover everything."""
    rank = Rank(
        title="Small",
        published=config,
        context_tokens=16,
        batch_sizes=(1, 2),
        long_contexts=(48, 160),
        prefill_tokens=32,
        short_prefill_tokens=8,
        prefix_tokens=PREFIX,
    )
    other = replace(
        rank, batch_sizes=(2,), long_contexts=(), prefix_tokens=0, draft_tokens=draft_tokens
    )
    launches = {
        name: replace(launch, arguments=arguments, environment=environment)
        for name, launch in HOSTS[host].launches.items()
        if name in ("default", "mlafuse")
    }
    monkeypatch.setitem(RANKS, "small", rank)
    monkeypatch.setitem(RANKS, "other", other)
    monkeypatch.setitem(HOSTS, host, replace(HOSTS[host], driver=driver, launches=launches))
    out = folder / "run.json"
    engines = ["--models", "small", "other", "--launches", "other/default", "small/mlafuse"]
    status = measure.main([host, *engines, "--out", str(out), "--hang-after", "600"])

    run = results.load(out)
    assert [row.errors for row in run.rows] == [{}, {}]
    assert status == 0
    assert run.host_version
    stock, fused = run.rows
    assert list(stock.decode_ms) == ["2"]
    assert list(fused.decode_ms) == ["1", "2", "1@48", "1@160"]
    assert list(run.kernels[fused.name]) == ["1", "2"]
    assert list(fused.prefill_wall_ms) == list(fused.prefill_busy_ms) == ["32", "8", "32@128"]
    assert all(min(samples) > 0 for samples in fused.prefill_busy_ms.values())
    assert list(fused.memory_gib) == ["allocated", "reserved"]
    assert fused.fused_layers["rope_store"] == LAYERS
    assert stock.checks_s is None
    assert fused.checks_s is not None
    assert any("rope_store: fused" in line for line in fused.plugin_log)
    with tarfile.open(folder / "run.logs.tar.xz") as logs:
        assert b"rope_store" not in logs.extractfile(f"{stock.name}.log").read()
        assert b"rope_store" in logs.extractfile(f"{fused.name}.log").read()


@pytest.mark.vllm
def test_vllm(tmp_path, monkeypatch):
    from cpu_engines import ENGINE, ENVIRONMENT

    # The CPU has no block-FP8 kernels.
    config = dict(RANKS["r1"].published) | SMALL | {"first_k_dense_replace": 1}
    del config["quantization_config"]
    kept = ("kv_cache_memory_bytes", "max_num_seqs", "worker_cls", "distributed_executor_backend")
    arguments = {name: ENGINE[name] for name in kept}
    rehearse(
        "vllm",
        driver="benchmarking.cpu_drivers:Vllm",
        config=config,
        arguments=arguments | {"enforce_eager": True, "max_num_batched_tokens": 2048},
        environment=ENVIRONMENT,
        draft_tokens=3,
        folder=tmp_path,
        monkeypatch=monkeypatch,
    )


@pytest.mark.sglang
def test_sglang(tmp_path, monkeypatch):
    config = dict(RANKS["r1"].published) | SMALL
    # Off CUDA, SGLang would keep a quantised W_UK.
    plain = [f"model.layers.{layer}.self_attn.kv_b_proj" for layer in range(LAYERS)]
    config["quantization_config"] = config["quantization_config"] | {"ignored_layers": plain}
    rehearse(
        "sglang",
        driver="benchmarking.cpu_drivers:Sglang",
        config=config,
        arguments={
            "device": "cpu",
            "attention_backend": "fa3",
            "page_size": 4,
            "max_total_tokens": 1024,
            "cuda_graph_bs_decode": None,
            "cuda_graph_bs_prefill": None,
            "disable_overlap_schedule": True,
        },
        environment={
            "MLAFUSE_BACKEND": "reference",
            "TRITON_INTERPRET": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "0",
        },
        draft_tokens=0,  # Its speculation needs CUDA.
        folder=tmp_path,
        monkeypatch=monkeypatch,
    )
