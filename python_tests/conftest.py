import importlib.util
import os

import pytest

pytest_plugins = ["devices"]

# The hosts would otherwise probe outside addresses and send usage data.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
)
for name in [name for name in os.environ if name.startswith("MLAFUSE_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the hosts and the slow tests")


def pytest_collection_modifyitems(config, items):
    """Tests for a GPU that is not there are deselected, so that a skip stands out."""
    import torch

    unwanted = set() if torch.cuda.is_available() else {"gpu"}
    if config.getoption("--quick"):
        unwanted |= {"gpu", "vllm", "sglang", "slow"}
    dropped = {item for item in items if unwanted & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for host in ("vllm", "sglang"):
        if item.get_closest_marker(host) and not importlib.util.find_spec(host):
            pytest.skip(f"{host} is not installed")
