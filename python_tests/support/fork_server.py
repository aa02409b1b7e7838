"""Runs a function in a process of its own, without importing torch anew for every such process.

A server imports the libraries beneath both hosts, and forks for each call. They read variables when
they are imported, so a server belongs to one environment. It imports neither a host nor mlafuse.
"""

import functools
import gc
import importlib
import importlib.util
import inspect
import json
import os
import runpy
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

_PRELOADED = ("cpu_gemms", "torch._dynamo", "transformers.modeling_utils")
_LOCK = threading.Lock()


def call(function, arguments, environment):
    """`function(*arguments)`, whose output is printed. Arguments and result travel as JSON."""
    variables = {name: text for name, text in environment.items() if name != "PYTEST_CURRENT_TEST"}
    with tempfile.TemporaryDirectory() as name:
        folder, request = Path(name), [inspect.getfile(function), function.__name__, arguments]
        (folder / "request").write_text(json.dumps(request, default=os.fspath))
        os.mkfifo(folder / "output")
        with _LOCK:
            _server(frozenset(variables.items())).fork(folder)
        output = (folder / "output").read_text(errors="replace")  # until the process has ended
        assert (folder / "result").exists(), f"{function.__name__} failed:\n{output[-8000:]}"
        print(output)
        return json.loads((folder / "result").read_text())


class _Server:
    def __init__(self, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, __file__], env=dict(variables), **pipes)

    def fork(self, folder):
        print(folder, file=self._process.stdin, flush=True)
        assert f"{folder}\n" in self._process.stdout, "the fork server has exited"

    def __del__(self):
        self._process.stdin.close()  # which ends it


_server = functools.lru_cache(maxsize=3)(_Server)


def _serve():
    gc.disable()
    for module in _PRELOADED:
        if importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if not os.fork():
            try:
                _answer(Path(line.strip()))
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(0)  # Taking a host's modules apart would take seconds.
        print(line, end="", flush=True)


def _answer(folder):
    with open(folder / "output", "w") as output, open(os.devnull) as nothing:
        for file, descriptor in (nothing, 0), (output, 1), (output, 2):
            os.dup2(file.fileno(), descriptor)
    file, name, arguments = json.loads((folder / "request").read_text())
    (folder / "result").write_text(json.dumps(runpy.run_path(file)[name](*arguments)))


if __name__ == "__main__":
    tests = Path(__file__).parents[1]
    sys.path += [str(tests), str(tests.parent / "benchmarks")]
    _serve()
    os._exit(0)
