"""Launches in the style of the hosts' recipes. DENSE and SPARSE stand for model folders."""

import shlex

from configs import fp8, model, write
from mlafuse.explain.launch import explain_launch
from mlafuse.explain.prediction import HOSTS
from mlafuse.hardware import GPUS

_SIZES = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "vocab_size": 256}
_SIZES |= {"moe_layer_freq": 1, "max_position_embeddings": 4096}
_SPARSE = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
_SPARSE |= {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
VLLM = [
    "vllm serve DENSE --trust-remote-code --tensor-parallel-size 8 --enable-expert-parallel",
    "vllm serve DENSE -tp 8 -dcp 8 --gpu-memory-utilization 0.9 --served-model-name a b",
    "vllm serve DENSE -dp 8 -ep --enable-dbo --all2all-backend deepep_low_latency -dpl 8",
    "vllm serve DENSE --tensor_parallel_size=4 -pp=2 --kv_cache_dtype=fp8 --max-model-len 1k",
    "vllm serve SPARSE -tp 8 --speculative-config.method mtp --tool-call-parser glm47"
    " --speculative-config.num_speculative_tokens=1 --enable-auto-tool-choice",
    """vllm serve DENSE -sc '{"method": "mtp", "num_speculative_tokens": 1}' -O3""",
    "vllm serve DENSE -O0 --tensor-parallel 2 --dtype half --no-enable-prefix-caching",
    "vllm serve DENSE -cc.mode=0 --attention-config.backend FLASHMLA -q fp8",
    """vllm serve DENSE --compilation-config '{"cudagraph_mode": "PIECEWISE"}' --max-logprobs -1""",
    "vllm serve DENSE --kernel-config.moe_backend deep_gemm --linear-backend deep_gemm",
    "vllm serve DENSE --enforce-eager --no-enforce-eager -ep --disable-expert-parallel",
    "vllm serve -tp 2 --model DENSE --enable-lora --cpu-offload-gb 4.5",
    "vllm serve -tp 2 DENSE --offload-group-size 2 --attention-backend triton_mla",
    """vllm serve DENSE --additional-config '{"theirs": 1, "mlafuse": false}'""",
    "vllm serve DENSE --additional_config.theirs 1 --hf-overrides.num_hidden_layers 1",
    "vllm serve DENSE --config YAML --kv-cache-dtype fp8",
    "VLLM_USE_V1=1 python3 -m vllm.entrypoints.openai.api_server --model=DENSE -tp 8",
]
SGLANG = [
    "python3 -m sglang.launch_server --model DENSE --tp 8 --trust-remote-code --port 30000",
    "python -m sglang.launch_server --model-path SPARSE --tp 8 --dp 8 --enable-dp-attention",
    "sglang serve DENSE --tp-size=8 --dp-size=2 --enable-dp-attention --ep 8"
    " --moe-a2a-backend deepep --disable-cuda-graph",
    "sglang serve SPARSE --tp 8 --speculative-algorithm EAGLE --speculative-num-steps 3"
    " --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --mem-fraction-static 0.85",
    "sglang serve DENSE --tensor-parallel-size 4 --data-parallel-size 2 --speculative-algo NEXTN",
    "sglang serve --model-path DENSE --kv-cache-dtype fp8_e4m3 --attention-backend flashmla",
    "sglang serve DENSE --prefill-attention-backend fa3 --decode-attention-backend flashmla",
    "sglang serve DENSE --tp_size 2 --pp-size 2 --fp8_gemm_backend triton --quantization fp8",
    "sglang serve DENSE --lora-paths a=/absent b=/absent --max-lora-rank 8 --cpu-offload-gb 2",
    "sglang serve DENSE --enable-deterministic-inference --moe-runner-backend triton",
    "sglang serve DENSE --tp 8 --attn-dp-size 4 --dcp-size 2 --enable-mlafuse",
    "sglang serve DENSE --config YAML --kv-cache-dtype fp8_e4m3",
]


def written_out(lines, folder):
    """The words of each line, with real files for the names in capitals."""
    settings = folder / "launch.yaml"
    settings.write_text("tensor-parallel-size: 4\nkv-cache-dtype: auto\ntrust-remote-code: true\n")
    files = {
        "DENSE": write(folder / "dense", model(fp8(), **_SIZES)),
        "SPARSE": write(folder / "sparse", model(fp8(), **_SIZES | _SPARSE)),
        "YAML": str(settings),
    }
    for name, file in files.items():
        lines = [line.replace(name, file) for line in lines]
    return [shlex.split(line) for line in lines]


def both_ways(words, host):
    """What we read in a launch, and the arguments of the command that we print for it."""
    command = explain_launch(words, GPUS["sm90"], {}, quoted=False).command
    start = next(index for index, word in enumerate(words) if word.endswith(("serve", "server")))
    return HOSTS[host].read_line(words[start + 1 :], {}), shlex.split(command)[start + 1 :]


def misread_flags(theirs, ours):
    """The host's flags that our parser takes for another, and its spellings that ours lacks."""
    known = ours._option_string_actions
    wrong = []
    for action in theirs._actions:
        flags = [flag for flag in action.option_strings if not flag.startswith("--no-")]
        if any(flag in known for flag in flags):
            wrong += [flag for flag in flags if flag not in known]
        else:
            wrong += [
                flag for flag in flags if ours.parse_known_args([flag, "1"])[1] != [flag, "1"]
            ]
    return wrong + [flag for flag in known if flag not in theirs._option_string_actions]
