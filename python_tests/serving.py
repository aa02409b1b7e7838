"""One request to a real `vllm serve` on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request


def serve_once(model, log, *flags, env=None):
    """The tokens that the server answers with. Its output goes to `log`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
    body = {"prompt": list(range(9, 29)), "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
    try:
        for _ in range(900):
            assert server.poll() is None, log.read_text()[-6000:]
            try:
                with urllib.request.urlopen(request, timeout=300) as reply:
                    return json.load(reply)["choices"][0]["token_ids"]
            except urllib.error.URLError as error:
                if not isinstance(error.reason, ConnectionRefusedError):
                    raise
                time.sleep(1)
        raise TimeoutError(log.read_text()[-6000:])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
