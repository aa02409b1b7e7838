import pytest

from mlafuse_entrypoints.cli import main


@pytest.fixture
def run(capsys, monkeypatch):
    """`mlafuse compare` in this process: its status, output and errors."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def compare(*arguments):
        return main(["compare", *map(str, arguments)]), *capsys.readouterr()

    return compare
