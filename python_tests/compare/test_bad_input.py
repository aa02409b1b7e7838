"""Prompt files as people save them, and servers that fail in ways that a host will not on cue."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mlafuse.compare import prompts
from mlafuse.errors import InputError

KEY = "sk-secret"
TEXTS = ["First prompt", "第二\u2028个"]


def stream(value=-1.0, tokens=32, end="[DONE]"):
    """Answers every prompt alike, and then sends `end`."""

    def respond(request):
        count = min(tokens, request["max_tokens"])
        logprobs = {"tokens": ["a"] * count, "token_logprobs": [value] * count}
        logprobs["top_logprobs"] = [{"a": value}] * count
        choices = [{"index": it, "logprobs": logprobs} for it in range(len(request["prompt"]))]
        return 200, f"data: {json.dumps({'choices': choices})}\r\n\r\ndata: {end}\r\n\r\n"

    return respond


@pytest.fixture
def serve():
    """Starts a server that gives this status and text for its models, and for a completion."""

    def start(models=(200, '{"data": [{"id": "model"}]}'), completion=stream()):  # noqa: B008
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(*models)

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.reply(*completion(json.loads(body)))

            def reply(self, status, text):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [
        ({"models": (200, '{"data": [{"id": "other"}]}')}, "serves other, not model"),
        ({"models": (200, '{"data": []}')}, "serves no model, not model"),
        ({"models": (200, "<html>")}, "did not answer /v1/models in OpenAI's format"),
        ({"models": (403, f"bad key {KEY}\x1b[2J")}, r"(check MLAFUSE_API_KEY): bad key [key]\x1b"),
        ({"completion": lambda _: (503, "busy")}, "refused /v1/completions with HTTP 503: busy"),
        ({"completion": stream(tokens=5, end="[DONE]")}, "for 5 of a prompt's 32 tokens"),
        ({"completion": stream(end='{"error": "out of memory"}')}, "out of memory"),
    ],
)
def test_a_server_that_fails_exits_2(run, serve, monkeypatch, behaviour, said):
    monkeypatch.setenv("MLAFUSE_API_KEY", f"{KEY}\r\n")
    status, out, error = run(serve(), fused := serve(**behaviour))
    assert (status, out) == (2, "")
    assert f"the fused server at {fused} " in error and said in error and KEY not in error


def test_a_server_that_is_silent_or_absent_exits_2(run, serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "was silent for 0.05 s" in run(url, serve(), "--timeout", 0.05)[2]
    status, _, error = run(url, serve())
    assert (status, "cannot be reached" in error) == (2, True)


@pytest.mark.parametrize("value", [None, float("nan"), float("-inf")])
def test_a_value_that_is_no_number_is_a_difference(run, serve, value):
    status, out, _ = run(serve(), serve(completion=stream(value)), "--json")
    assert (status, json.loads(out)["difference"]) == (1, 9998)


def test_every_batch_is_full_and_every_prompt_counts_once(run, serve, tmp_path):
    sizes = []
    recording = serve(completion=lambda body: sizes.append(len(body["prompt"])) or stream()(body))
    (tmp_path / "three.txt").write_text("a\nb\nc\n")
    flags = "--prompts", tmp_path / "three.txt", "--batch-sizes", 2, "--tokens", 4, "--json"
    status, out, _ = run(f"{recording}/v1/", serve(), *flags)
    assert (status, sizes) == (0, [1, 1, 1, 1, 2, 2, 2])  # Each size has one request to warm up.
    assert [batch["compared_tokens"] for batch in json.loads(out)["batches"]] == [12, 12]


def test_only_a_terminal_gets_the_progress_bar(run, serve, monkeypatch):
    assert run(serve(), serve())[2] == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "Comparing:   0%" in run(serve(), serve())[2]


@pytest.mark.parametrize(("context", "count"), [(None, 32), (8192, 31), (4096, 30)])
def test_built_in_prompts_that_may_not_fit_are_left_out(run, serve, context, count):
    short = serve(models=(200, json.dumps({"data": [{"id": "model", "max_model_len": context}]})))
    assert json.loads(run(serve(), short, "--json")[1])["prompts"] == count


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--tokens", 1], "--tokens"),
        (["--batch-sizes", 1], "--batch-sizes"),
        (["--batch-sizes", 0, 4], "--batch-sizes"),
        (["--timeout", "nan"], "--timeout"),
        (["--tolerance", -1], "--tolerance"),
        (["--model", "absent"], "serves model, not absent"),
        (["--prompts", "absent.txt"], "absent.txt: No such file"),
    ],
)
def test_a_bad_flag_is_named(run, serve, arguments, said):
    status, _, error = run(serve(), serve(), *arguments)
    assert (status, said in error) == (2, True)


def test_a_secret_in_the_wrong_place_is_not_repeated(run, serve, monkeypatch):
    url = serve()
    errors = [run(url.replace("//", f"//me:{KEY}@"), url)[2], run("file:///absent", url)[2]]
    monkeypatch.setenv("MLAFUSE_API_KEY", f"{KEY}\n{KEY}")
    errors.append(run(url, url)[2])
    causes = "holds a password", "no http or https address", "an HTTP header cannot hold"
    assert all(it in error and KEY not in error for it, error in zip(causes, errors, strict=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "\n".join(TEXTS).encode()),
        ("windows.txt", "\r\n\r\n".join([*TEXTS, ""]).encode("utf-8-sig")),
        ("lines.JSONL", f'"{TEXTS[0]}"\r\n{{"prompt": "{TEXTS[1]}"}}\r\n'.encode("utf-8-sig")),
        ("list.json", json.dumps(TEXTS, indent=2).encode()),
    ],
)
def test_a_prompt_file_gives_the_same_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert prompts.read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("wide.txt", "text".encode("utf-16"), "save it as UTF-8"),
        ("wide.txt", "text".encode("utf-16-le"), "save it as UTF-8"),
        ("empty.txt", b" \n", "no prompt"),
        ("cut.jsonl", b'"a"\n\n{"prompt"', "cut.jsonl:3: not valid JSON"),
        ("chat.jsonl", b'{"messages": []}', 'chat.jsonl:1: expected a text, or .* "prompt"'),
        ("object.json", b"{}", "expected a list"),
    ],
)
def test_a_bad_prompt_file_names_the_cause(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=said):
        prompts.read(tmp_path / name)
