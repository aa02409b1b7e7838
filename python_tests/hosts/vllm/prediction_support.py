"""Build a model with the command that `mlafuse explain` prints, and describe it both ways."""

import functools
import shlex
import traceback
from unittest.mock import patch

import posing
from mlafuse.errors import InputError
from mlafuse.explain import Options, explain
from mlafuse.hardware import by_architecture
from mlafuse.hosts.prediction import arguments
from mlafuse.hosts.vllm.rules.launch import cache_of
from mlafuse.plan import Kernels, decide
from mlafuse.settings import Settings

# For the launches of which `explain` prints no command.
_FLAGS = {"aiter": None, "enable_dbo": "--enable-dbo --all2all-backend deepep_low_latency"}


def compare(gpus, cases, hopper_only=()):
    """For each CUDA capability or AMD architecture, and each case: the prediction, and what the
    adapter says of the real thing. An AMD GPU needs the process to itself."""
    results = {}
    for target in gpus:
        if isinstance(target, int):
            posing.pose_as_cuda(target)
        else:
            posing.pose_as_rocm(target, any(options.get("aiter") for _, options in cases.values()))
        gpu = by_architecture(f"sm{target}" if isinstance(target, int) else target)
        for name, (folder, options) in cases.items():
            if name in hopper_only and target != 90:
                continue
            command, predicted = _predict(folder, gpu, Options(**options))
            try:
                built = _build(command, gpu)
            except Exception:
                built = traceback.format_exc()
            results[f"{name} {target}"] = [predicted, built]
    return results


def _predict(folder, gpu, options):
    """The launch command, and the facts; None if vLLM is expected to refuse."""
    plain = shlex.join(["vllm", "serve", folder, "--additional-config", "{}"])
    plain += f" {shlex.join(arguments(options, _FLAGS))}"
    try:
        explanation = explain(folder, gpu, options, Settings())
    except InputError:
        return plain, None
    if explanation.refusal:
        assert not explanation.command
        online = options.quantization
        if online and explanation.method:  # vLLM takes no second method as --quantization.
            plain = plain.replace("--quantization ", "--quantization-config.linear ")
        return plain, None
    drafts = "mtp" in options.speculative_config
    facts = _facts(explanation.plan, explanation.attention_backend, drafts)
    return explanation.command or plain, facts | {"cache": explanation.plan.kv_cache()["layout"]}


def _build(command, gpu):
    import torch
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    from mlafuse.hosts.vllm import describe

    # The switch is left out: these are the layers that the adapter finds.
    _, _, folder, _, _, *flags = shlex.split(command[command.index("vllm serve") :])
    fixed = ["--model", folder, "--skip-tokenizer-init", "--max-model-len", "64"]
    parsed = _parser().parse_args([*fixed, "--language-model-only", *flags])
    posing.inspect_models_in_process()
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    init_workspace_manager(torch.device("meta"))
    with (
        posing.building(config),
        patch("torch.cuda.current_device", return_value="meta"),
        patch("torch.accelerator.current_device_index", return_value=0),
        patch.multiple(torch.cuda, Stream=object, Event=object),
    ):
        model, speculation = initialize_model(config), config.speculative_config
        drafts = bool(speculation and speculation.method == "mtp")
        draft = (
            initialize_model(config, model_config=speculation.draft_model_config)
            if drafts
            else None
        )
        found = describe.describe(model, draft, config)
    attention = next(
        (module for module in model.modules() if isinstance(module, MLAAttention)), None
    )
    plan = decide([*found.layers.values()], gpu, found.launch, Settings(), Kernels())
    cache = cache_of(attention.kv_cache_dtype).layout if attention else plan.kv_cache()["layout"]
    return _facts(plan, found.attention_backend, drafts) | {"cache": cache}


@functools.cache
def _parser():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def _facts(plan, backend, drafts):
    facts = {"compiled": plan.launch.compiled, "backend": backend}
    for planned in plan.layers:
        layer, mla = planned.layer, planned.layer.mla
        if layer.draft and not drafts:
            continue
        indexer = mla and mla.indexer
        readers = (*layer.inputs, *layer.query_readers, mla and mla.o_proj)
        if block := layer.windowed:
            readers += block.wo_a, block.wo_b
            widths = block.shape, block.side_widths, block.selected, layer.hyper
            facts[f"{layer.index} windowed"], indexer = str(widths), block.indexer
        for projection in filter(None, readers):
            # The prediction names the kernel only for FP8.
            gemm = projection.gemm if projection.quant.is_fp8 else ""
            gemm = gemm.replace("Preshuffled", "")  # which AITER decides from its tuning tables
            facts[f"{layer.index} {projection.name}"] = (
                f"{projection.quant} {gemm} {projection.accepts}"
            )
        if mla:
            facts[f"{layer.index} mla"] = f"{mla.shape} {mla.cache.layout}"
        if indexer:
            facts[f"{layer.index} indexer"] = f"{indexer.num_heads} {indexer.head_dim}"
        facts[f"{layer.index} fused"] = " ".join(filter(planned.has, planned.fusions))
    return facts
