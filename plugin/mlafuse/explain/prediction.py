"""Describe each layer as a host's adapter would, and let the guards decide."""

import json
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from mlafuse.errors import InputError, unknown
from mlafuse.explain.mlp import with_mlp
from mlafuse.explain.windowed import as_windowed
from mlafuse.hardware import Gpu
from mlafuse.hosts.options import FLAGS, Options, flag_of
from mlafuse.hosts.prediction import Attention, Prediction
from mlafuse.hosts.sglang.rules.prediction import Sglang
from mlafuse.hosts.vllm.rules.prediction import Vllm
from mlafuse.model.checkpoint import (
    LayerModules,
    Method,
    Model,
    Module,
    Source,
    layer_modules,
    read_files,
    read_method,
    read_model,
)
from mlafuse.model.checkpoint.indexers import index_head_dim
from mlafuse.model.checkpoint.model import architecture_of
from mlafuse.model.checkpoint.modules import o_proj_module
from mlafuse.model.families import UNKNOWN, family_of
from mlafuse.model.fields import excerpt
from mlafuse.model.layer import Indexer, Layer, Mla, Projection
from mlafuse.model.obstacles import Obstacle
from mlafuse.plan import Kernels, Launch, MoeChoice, Plan, decide
from mlafuse.plan.moe import Experts
from mlafuse.plan.report import Explanation
from mlafuse.settings import Backend, Settings

HOSTS: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}


def explain(
    source: str | Source,
    gpu: Gpu,
    options: Options = Options(),  # noqa: B008  Frozen.
    settings: Settings = Settings(),  # noqa: B008
    kernels: Kernels = Kernels(),  # noqa: B008
    any_family: bool = False,
) -> Explanation:
    """The plan for a folder, a config file or a hub id. Raises InputError for bad input.

    With `any_family`, a family outside the list is read as if it had DeepSeek's layers.
    """
    _check(options, gpu)
    files = read_files(Source(source) if isinstance(source, str) else source)
    method = read_method(files, HOSTS[options.host].READERS)
    name = architecture_of(files.config)
    if family_of(name) == UNKNOWN and not any_family:
        return _of_unknown_family(name, method, gpu, options)
    model, ranks = read_model(files.config), options.attention_ranks
    if model.num_heads % ranks:
        cause = f"{model.num_heads} heads cannot be split by --tensor-parallel-size {ranks}"
        raise model.config["num_attention_heads"].error(cause)
    host = HOSTS[options.host](model, method, gpu, options)
    attention = host.attention() if model.mla else None
    modules = list(layer_modules(model, host.RENAMED, ranks))
    layers = [_layer(host, model, parts, attention) for parts in modules]
    moe = _moe(host, (parts.experts for parts in modules if parts.experts), settings)
    layers = [
        with_mlp(layer, host, parts, moe) for layer, parts in zip(layers, modules, strict=True)
    ]
    plan = decide(layers, gpu, host.launch(), settings, kernels, moe)
    words = host.command(files.model or "")
    if not files.model:
        host.notes.append("there is no launch command: a host reads only a file named config.json")
    supported = plan.fuses_anything and not host.refusal
    whole = all(getattr(options, name) == getattr(Options(), name) for name in host.INCOMPLETE)
    command = command_line(variables(settings) | host.variables(options), words)
    return Explanation(
        architecture=model.architecture,
        method=method.name if method else None,
        attention_backend=attention.backend if attention else None,
        plan=plan,
        command=command if supported and whole and files.model else "",
        notes=tuple(dict.fromkeys(_notes(host, plan, settings))),
        switch=shlex.join(host.SWITCH) if supported else "",
        refusal=host.refusal,
    )


def _of_unknown_family(name: str, method: Method | None, gpu: Gpu, options: Options) -> Explanation:
    name = excerpt(name) or "an unnamed architecture"
    reason = f"{name} is of no model family that mlafuse knows"
    launch = Launch(options.host, HOSTS[options.host].FUSIONS, obstacles=(Obstacle(reason),))
    note = "nothing is predicted; in a server, the plugin fuses only layers that it recognises"
    return Explanation(
        architecture=name,
        method=method.name if method else None,
        attention_backend=None,
        plan=decide([], gpu, launch, Settings(), Kernels()),
        command="",
        notes=(note,),
        refusal=reason,
    )


def command_line(environment: Mapping[str, str], words: Iterable[str]) -> str:
    """As a shell takes it. There, quotes around a whole assignment would make it a program."""
    parts = (word.partition("=") for word in (*map("=".join, environment.items()), *words))
    return " ".join(
        f"{name}={shlex.quote(value)}"
        if equals and name.isidentifier()
        else shlex.quote(name + equals + value)
        for name, equals, value in parts
    )


def _check(options: Options, gpu: Gpu) -> None:
    if options.host not in HOSTS:
        raise unknown("--host", options.host, HOSTS)
    if options.aiter and not gpu.is_rocm:
        raise InputError(f"--aiter: AITER needs an AMD GPU, not {gpu.architecture}")
    for option in FLAGS:
        flag, value = flag_of(option.name), getattr(options, option.name)
        if type(option.default) in (int, float) and not option.default <= value < math.inf:
            raise InputError(f"{flag}: expected at least {option.default:g}, got {value}")
        if (owner := option.metadata["host"]) not in (
            None,
            options.host,
        ) and value != option.default:
            raise InputError(
                f"{flag} is {HOSTS[owner].TITLE}'s; {HOSTS[options.host].TITLE} has no such flag"
            )
        if option.name.endswith("_config") and value:
            try:
                json.loads(value)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{flag}: not valid JSON: {error}") from error
    ranks = options.attention_ranks
    if not ranks or options.tensor_parallel_size % (ranks * options.attn_dp_size):
        raise InputError(
            f"--tensor-parallel-size {options.tensor_parallel_size} must be a multiple of "
            "--attn-dp-size times --prefill-context-parallel-size"
        )


def _layer(
    host: Prediction, model: Model, modules: LayerModules, attention: Attention | None
) -> Layer:
    def projection(module: Module) -> Projection:
        return host.projection(module, host.scheme(module, modules.draft))

    inputs, mla = tuple(map(projection, modules.inputs)), None
    if model.mla and attention and inputs:
        shape = replace(model.mla, num_heads=model.num_heads // host.options.attention_ranks)
        q_b_proj = projection(modules.q_b_proj) if modules.q_b_proj else None
        indexer, width = None, index_head_dim(model.config)
        if modules.wq_b:
            indexer = Indexer(modules.wq_b.shape[0] // width, width, projection(modules.wq_b))
        o_proj = o_proj_module(model, modules.index, inputs=shape.num_heads * shape.v_head_dim)
        mla = Mla(
            shape, attention.cache, q_b_proj, indexer, projection(o_proj), sparse=model.sparse
        )
    obstacles = host.obstacles(attention, modules.draft)
    layer = Layer(
        modules.index, model.hidden_size, host.dtype, inputs, mla, modules.draft, obstacles
    )
    return as_windowed(layer, host) if host.is_windowed() else host.completed(layer, attention)


def _moe(host: Prediction, modules: Iterable[Module], settings: Settings) -> MoeChoice | None:
    """The choice for the first layer with FP8 experts."""
    schemes = (host.scheme(module, draft=False) for module in modules)
    scheme = next((scheme for scheme in schemes if scheme.is_fp8), None)
    if scheme is None:
        return None
    options, method = host.options, host.method.name if host.method else "online"
    if options.moe_backend not in ("auto", *host.MOE.backends):  # The host knows it, and decides.
        return MoeChoice(selected=options.moe_backend, rejected={})
    experts = Experts(scheme.weights, scheme.inputs, method)  # type: ignore[arg-type]
    return host.MOE.choose(
        host.gpu,
        experts,
        requested=options.moe_backend,
        denied=settings.deny_moe,
        aiter=options.aiter,
        expert_parallel=options.enable_expert_parallel,
    )


def _notes(host: Prediction, plan: Plan, settings: Settings) -> Iterator[str]:
    config = host.model.config
    if host.model.mla and "q_lora_rank" not in config.members():
        cause = "absent, so taken as null; the host may fill in its model class's default instead"
        yield str(config["q_lora_rank"].error(cause))
    if host.method:
        yield from host.method.warnings.values()
    yield from filter(None, [host.refusal, *host.notes])
    if settings.strict and not plan.fuses_anything:
        yield "the host will not start: MLAFUSE_STRICT is set and nothing is fused"


def variables(settings: Settings) -> dict[str, str]:
    """The environment that gives `settings`. Its values come from fixed lists of plain words."""
    variables = {
        "MLAFUSE_DISABLE": ",".join(sorted(settings.disable)),
        "MLAFUSE_PREVIEW": ",".join(sorted(settings.preview)),
        "MLAFUSE_DENY_MOE": ",".join(sorted(settings.deny_moe)),
        "MLAFUSE_BACKEND": "" if settings.backend == Backend.AUTO else settings.backend,
        "MLAFUSE_STRICT": "1" if settings.strict else "",
        "MLAFUSE_OVER_AITER": "1" if settings.over_aiter else "",
    }
    return {name: value for name, value in variables.items() if value}
