"""`mlafuse bench`: its flags, the layer that they describe, and its output."""

import argparse
import contextlib
import importlib.util
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlafuse import __version__
from mlafuse.bench import report
from mlafuse.errors import InputError
from mlafuse.explain import Options, explain
from mlafuse.formats import CacheLayout, MlaShape, Quant, moe, projections
from mlafuse.fusions import AROUND_EXPERTS, WINDOWED, Fusion
from mlafuse.fusions.attention import limits as attention_limits
from mlafuse.fusions.linear import limits as linear_limits
from mlafuse.fusions.prefill import limits as prefill_limits
from mlafuse.hardware import GPUS, Gpu
from mlafuse.model.layer import Cache, Layer, Mla, Mlp, Projection
from mlafuse.plan.verdict import verdict_on
from mlafuse.settings import Backend, Settings

if TYPE_CHECKING:
    import torch

    from mlafuse.runtime.workload import Workload

_SIZES = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_QUANTS = (Quant.NONE, Quant.FP8_TOKEN, Quant.FP8_GROUP128, Quant.FP8_GROUP64)
_CONTEXT = 1024
_CHARTS = (".png", ".svg", ".pdf")
_DEEPSEEK_V3 = MlaShape(128, 1536, 512, 128, 64, 128)
_DEEPSEEK_V3_MOE = Mlp(2048, (), experts=256, routing=moe.Routing(8, 8, top_groups=4, scale=2.5))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="as for explain; DeepSeek-V3 if left out")
    add("--tensor-parallel-size", type=int, default=8, metavar="N", help="ranks (default: 8)")
    add("--kv-cache-dtype", choices=["auto", "fp8"], default="fp8", help="(default: fp8)")
    add("--tokens", type=int, nargs="+", default=_SIZES, metavar="N", help="the batch sizes")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="also save a chart, such as bench.png")


def run(arguments: argparse.Namespace) -> int:
    """Measure and print. Everything that can be refused is, before the first measurement."""
    if wrong := [size for size in arguments.tokens if not 1 <= size <= _SIZES[-1]]:
        raise InputError(f"--tokens: expected sizes from 1 to {_SIZES[-1]}, got {wrong[0]}")
    if chart := arguments.plot:
        if chart.suffix.lower() not in _CHARTS or not chart.parent.is_dir():
            kinds = ", ".join(_CHARTS)
            raise InputError(f"--plot {chart}: expected a {kinds} file in a folder that exists")
        if not importlib.util.find_spec("matplotlib"):
            raise InputError("--plot needs matplotlib: pip install matplotlib")
    settings = Settings.from_environment(Fusion)
    ranks, cache = arguments.tensor_parallel_size, arguments.kv_cache_dtype
    layer, planned = _layer(arguments.model, ranks, cache, settings)
    with contextlib.redirect_stdout(sys.stderr):  # The hosts log to stdout.
        found = _measure(layer, planned, arguments.tokens, settings)
    if not found["results"]:
        raise InputError("--tokens: no fusion of this model takes such batches on this GPU")
    print(json.dumps(found, indent=2) if arguments.json else report.table(found))
    if chart:
        report.plot(found, chart)
    return 0


def _layer(
    model: str | None, ranks: int, cache: str, settings: Settings
) -> tuple[Layer, frozenset[str]]:
    """The layer, and those of its fusions that make their own inputs."""
    if model is None:
        if ranks < 1 or _DEEPSEEK_V3.num_heads % ranks:
            raise InputError(f"--tensor-parallel-size: 128 heads cannot be split by {ranks}")
        shape = replace(_DEEPSEEK_V3, num_heads=_DEEPSEEK_V3.num_heads // ranks)
        mla = Mla(shape, Cache(CacheLayout.FP8 if cache == "fp8" else CacheLayout.PLAIN, ""))
        mlp = _DEEPSEEK_V3_MOE if ranks in (2, 4, 8, 16) else None
        mlp = mlp and replace(mlp, width=mlp.width // ranks)
        inputs = (Projection("", Quant.FP8_GROUP128),)
        return Layer(0, 7168, "bfloat16", inputs, mla, mlp=mlp), frozenset()
    # Hopper's layouts are those that the ops write, whatever the GPU.
    options = Options(tensor_parallel_size=ranks, kv_cache_dtype=cache)
    previews = Settings(preview=settings.preview)
    plan = explain(model, GPUS["sm90"], options, previews, any_family=True).plan
    if plan.layers and plan.layers[0].layer.windowed:
        fullest = max(plan.layers, key=lambda planned: len(planned.layer.inputs))
        if not (fusions := frozenset(filter(fullest.has, WINDOWED))):
            raise InputError(f"{model}: {verdict_on(plan).summary}")
        return fullest.layer, fusions
    layer = next((planned.layer for planned in plan.layers if planned.layer.mla), None)
    if not layer or not layer.mla or not isinstance(layer.mla.cache.layout, CacheLayout):
        raise InputError(f"{model}: it has no MLA layer whose cache mlafuse writes")
    if against := layer.mla.shape.refusal():
        raise InputError(f"{model}: {against}")
    blocks = Fusion.MOE_BLOCK, Fusion.INT4_MOE_BLOCK
    fused = (planned.layer.mlp for planned in plan.layers if any(map(planned.has, blocks)))
    return replace(layer, mlp=next(fused, None)), plan.enabled & {Fusion.INT4_MOE_BLOCK}


def _offered(layer: Layer, quant: Quant, gpu: Gpu, settings: Settings) -> set[Fusion]:
    """Which of attention and o_proj have kernels for the layer, and may launch them."""
    assert layer.mla
    shape, facts = layer.mla.shape, {"architecture": gpu.architecture, "dtype": "bfloat16"}
    refusals = {
        Fusion.DECODE_ATTENTION: attention_limits.refusal(
            **facts,
            heads=shape.num_heads,
            latent=shape.kv_lora_rank,
            rope=shape.qk_rope_head_dim,
            value=shape.v_head_dim,
        ),
        Fusion.SPARSE_ATTENTION: prefill_limits.refusal(
            **facts,
            heads=shape.num_heads,
            latent=shape.kv_lora_rank,
            rope=shape.qk_rope_head_dim,
            layout=layer.mla.cache.layout,
        ),
        Fusion.O_PROJ: linear_limits.refusal(
            **facts, quant=quant, rows=layer.hidden_size, columns=shape.num_heads * shape.v_head_dim
        ),
    }
    return {name for name in refusals if name.spec.is_offered(settings) and not refusals[name]}


def _measure(
    layer: Layer, planned: frozenset[str], sizes: list[int], settings: Settings
) -> dict[str, Any]:
    import torch

    from mlafuse.bench.measure import measure
    from mlafuse.plan.backends import backend_for, backend_refusal
    from mlafuse.runtime import backends, library

    if not torch.cuda.is_available():
        raise InputError("bench needs a GPU, and torch finds none")
    device, asked = torch.device("cuda", 0), settings.backend
    gpu, kernels = library.gpu_of(device), backends.installed_kernels()
    if not (backend := backend_for(gpu, asked, kernels)):
        raise InputError(f"there are no kernels to time: {backend_refusal(gpu, asked, kernels)}")
    work = _workload(layer, planned, gpu=gpu, backend=backend, device=device, settings=settings)
    block = layer.mla or layer.windowed
    assert block
    facts = {"hidden_size": work.hidden_size, **asdict(block.shape), "input": work.quant}
    return {
        "version": __version__,
        "backend": backend,
        "gpu": torch.cuda.get_device_name(device),
        "torch": torch.__version__,
        "layer": facts | {"cache": block.cache.layout},
        **measure(work, sizes),
    }


def _workload(
    layer: Layer,
    planned: frozenset[str],
    *,
    gpu: Gpu,
    backend: Backend,
    device: "torch.device",
    settings: Settings,
) -> "Workload":
    import torch

    from mlafuse.runtime.workload import Workload

    quant = layer.inputs[0].quant
    quant = quant if quant in _QUANTS and gpu.fp8_gemm else Quant.NONE
    on_hopper = (backend, gpu.architecture) == (Backend.NATIVE, moe.ARCHITECTURE)
    work = Workload(
        hidden_size=layer.hidden_size,
        shape=_DEEPSEEK_V3,  # A layer without MLA has no step that reads this or the layout.
        quant=quant,
        layout=CacheLayout.PLAIN,
        index_heads=None,
        fp8=getattr(torch, gpu.fp8_dtype),
        device=device,
        layer=layer,
        planned=planned if on_hopper else frozenset(),
    )
    if not (mla := layer.mla):
        return work
    widths, fp8_experts = (layer.hidden_size, mla.shape), None if planned else layer.mlp
    against = projections.refusal(gpu.architecture, "bfloat16", *widths, (quant, quant))
    offered = _offered(layer, quant, gpu, settings) if backend == Backend.NATIVE else set()
    is_around = gpu.fp8_gemm and all(name.spec.is_offered(settings) for name in AROUND_EXPERTS)
    return replace(
        work,
        shape=mla.shape,
        layout=CacheLayout(mla.cache.layout),
        index_heads=mla.indexer.num_heads if mla.indexer else None,
        projects=backend == Backend.NATIVE and not against,
        mlp=fp8_experts if on_hopper else None,
        around=fp8_experts if is_around else None,
        context=_CONTEXT if Fusion.DECODE_ATTENTION in offered else 0,
        selects=mla.sparse and Fusion.SPARSE_ATTENTION in offered,
        outputs=Fusion.O_PROJ in offered,
    )
