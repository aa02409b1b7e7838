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


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for host in ("vllm", "sglang"):
        if item.get_closest_marker(host) and not importlib.util.find_spec(host):
            pytest.skip(f"{host} is not installed")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
