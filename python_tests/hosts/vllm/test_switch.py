"""The switch, the compile-cache key and the order of passes, on vLLM's real configuration."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import mlafuse
from mlafuse.fusions import Fusion
from mlafuse.hosts.vllm.rules.launch import FUSIONS
from models import write_config
from posing import building, engine_config, pose_as_cuda, run_in_subprocess

pytestmark = pytest.mark.vllm

ON, OFF = {"mlafuse": True}, {"mlafuse": False}
# Name: --additional-config, the environment, and the switch or words of the error.
LAUNCHES = {
    "not asked": ({}, {}, None),
    "not asked, bad setting": ({}, {"MLAFUSE_BACKEND": "fast"}, None),
    "flag": (ON, {}, True),
    "variable": ({}, {"MLAFUSE_ENABLE": "TRUE"}, True),
    "flag over variable": (OFF, {"MLAFUSE_ENABLE": "1"}, False),
    "true as text": ({"mlafuse": "true"}, {}, True),
    "false as text": ({"mlafuse": "False"}, {"MLAFUSE_ENABLE": "1"}, "False"),
    "all fusions off": (ON, {"MLAFUSE_DISABLE": "all"}, True),
    "text for a flag": ({"mlafuse": "yes"}, {}, ["--additional-config", "yes", "true", "false"]),
    "bad back end": (ON, {"MLAFUSE_BACKEND": "fast"}, ["MLAFUSE_BACKEND", "fast", "native"]),
    "bad fusion": (ON, {"MLAFUSE_DISABLE": "concat_k,rop"}, ["MLAFUSE_DISABLE", "rope_store"]),
}


def _switches(model):
    results = {}
    for name, (extra, environment, _) in LAUNCHES.items():
        with patch.dict(os.environ, environment):
            try:
                config = engine_config(model, additional_config=dict(extra))
                results[name] = config.additional_config.get("mlafuse")
            except ValueError as error:
                results[name] = str(error)
    return results | {"loaded": "mlafuse.ops" in sys.modules}


def _planned(model, gpu="sm90", **settings):
    from mlafuse.hardware import GPUS
    from mlafuse.hosts.vllm.passes import compilation
    from mlafuse.plan import Kernels, Launch, decide
    from mlafuse.prove.edits import Edits
    from mlafuse.settings import Settings

    config, chosen = engine_config(model, additional_config=dict(ON)), Settings(**settings)
    plan = decide([], GPUS[gpu], Launch("vllm", FUSIONS, compiled=True), chosen, Kernels())
    compilation.record([config], plan, chosen, [], Edits())
    return config


def _cache_keys(model):
    from vllm.compilation.caching import compute_env_and_config_hashes

    configs = {
        "stock": engine_config(model),
        "first": _planned(model),
        "again": _planned(model),
        "plan": _planned(model, "sm100"),
        "setting": _planned(model, disable=frozenset({Fusion.CONCAT_K})),
    }
    with patch.object(mlafuse, "__version__", "99"):
        configs["version"] = _planned(model)
    return {name: compute_env_and_config_hashes(config)[1] for name, config in configs.items()}


def _passes(model):
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    from mlafuse.hosts import patching
    from mlafuse.hosts.vllm.passes import compilation

    patching.install([compilation.PATCH])
    config, manager = _planned(model), PostGradPassManager()
    config.compilation_config.pass_config.fuse_allreduce_rms = True
    with building(config, "cpu"):
        manager.configure(config)
    return [type(graph_pass).__name__ for graph_pass in manager.passes]


def _survey(folder):
    pose_as_cuda(90)
    model = write_config(Path(folder), "deepseek", "block", 2)
    return {"switches": _switches(model), "keys": _cache_keys(model), "passes": _passes(model)}


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return run_in_subprocess(_survey, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_switch(survey, name):
    expected, found = LAUNCHES[name][2], survey["switches"][name]
    if isinstance(expected, list):
        assert [word for word in expected if word not in found] == []
    else:
        assert found == expected


def test_a_front_end_loads_no_kernels(survey):
    assert survey["switches"]["loaded"] is False


def test_the_cache_key_follows_plan_settings_and_version(survey):
    keys = dict(survey["keys"])
    assert keys.pop("again") == keys["first"]
    assert len(set(keys.values())) == len(keys)


def test_the_all_reduce_fusion_takes_its_norms_first(survey):
    passes = survey["passes"]
    assert passes.index("AllReduceFusionPass") < passes.index("NormQuantPass")
