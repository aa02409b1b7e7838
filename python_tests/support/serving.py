"""A real `vllm serve` on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request


def serving(model, log, *flags, env=None):
    """The server's address, once it is healthy. Its output goes to `log`."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    return listening([*command, "--skip-tokenizer-init"], log, env)


@contextlib.contextmanager
def listening(command, log, env=None):
    """The same for any command that takes --host and --port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 900
        while not _is_healthy(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_healthy(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
