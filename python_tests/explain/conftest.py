import os

import pytest

from mlafuse_entrypoints.cli import main


@pytest.fixture
def run(capsys, monkeypatch):
    """`mlafuse explain` in this process: its status, output and errors."""
    for name in [each for each in os.environ if each.startswith("MLAFUSE_")]:
        monkeypatch.delenv(name)

    def explain(model, *flags, gpu="H100"):
        status = main(["explain", str(model), *(["--gpu", gpu] if gpu else []), *flags])
        return status, *capsys.readouterr()

    return explain
