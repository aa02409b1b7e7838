"""`mlafuse compare`: its flags, the requests that it makes, and its output."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from mlafuse import __version__
from mlafuse.compare import figures, prompts, table
from mlafuse.compare.server import KEY_VARIABLE, Answer, Server
from mlafuse.errors import InputError

_LONGEST_TIMEOUT_S = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    add = parser.add_argument
    add("stock", metavar="STOCK_URL", help="a server without mlafuse, such as http://node1:8000")
    add("fused", metavar="FUSED_URL", help="the same launch with mlafuse")
    add("--prompts", type=Path, metavar="FILE", help="a prompt a line, or .jsonl, or .json")
    add("--model", metavar="NAME", help="the served model (default: stock's first)")
    add("--tokens", type=int, default=32, metavar="N", help="for each prompt (default: 32)")
    add(
        "--batch-sizes",
        type=int,
        nargs="+",
        default=[4, 16, 64],
        metavar="N",
        help="beside one prompt at a time (default: 4 16 64)",
    )
    add("--tolerance", type=float, default=0.0, metavar="NATS", help="allowed whatever the noise")
    add("--timeout", type=float, default=120.0, metavar="S", help="of silence (default: 120)")
    add("--json", action="store_true", help="print JSON")
    parser.epilog = f"If the servers want an API key, put it in {KEY_VARIABLE}."


def run(arguments: argparse.Namespace) -> int:
    """Print the comparison. Returns 1 if the answers differ by more than the noise allows."""
    _check(arguments)
    own = prompts.read(arguments.prompts) if arguments.prompts else None
    key = os.environ.get(KEY_VARIABLE, "").strip()
    servers = [
        Server(role, url, key=key, timeout_s=arguments.timeout)
        for role, url in {"stock": arguments.stock, "fused": arguments.fused}.items()
    ]
    model, context = _common_model(servers, arguments.model)
    texts = own or prompts.built_in(room=context and context - arguments.tokens)
    if not texts:
        raise InputError(f"--tokens {arguments.tokens}: the model's context is only {context}")
    sizes = sorted({1, *arguments.batch_sizes})
    stock, fused = _ask(servers, model=model, texts=texts, sizes=sizes, tokens=arguments.tokens)
    found = figures.compare(stock=stock, fused=fused, tolerance=arguments.tolerance)
    if arguments.json:
        facts = {"model": model, "prompts": len(texts), "tokens": arguments.tokens}
        head = {"version": __version__, "summary": table.summary(found)}
        print(json.dumps(head | facts | asdict(found), indent=2))
    else:
        setting = f"{len(texts)} prompts of {model!r}, {arguments.tokens} greedy tokens each"
        print(table.summary(found), setting, table.rows(found), sep="\n\n")
    return int(not found.agree)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.tokens < 2:
        raise InputError("--tokens: expected at least 2, as the first token is not decoded")
    if min(arguments.batch_sizes) < 1 or max(arguments.batch_sizes) < 2:
        raise InputError("--batch-sizes: expected positive sizes, one of them above 1")
    if not 0 < arguments.timeout <= _LONGEST_TIMEOUT_S:
        raise InputError(f"--timeout: expected seconds above 0 and up to {_LONGEST_TIMEOUT_S}")
    if not 0 <= arguments.tolerance < math.inf:
        raise InputError(f"--tolerance: expected at least 0, got {arguments.tolerance}")


def _common_model(servers: Sequence[Server], name: str | None) -> tuple[str, int | None]:
    """The model's name, and the shorter of the context lengths that the servers give."""
    lengths = []
    for server in servers:
        served = server.models()
        name = name or next(iter(served), None)
        if name not in served:
            wanted = f", not {name}" if name else ""
            raise server.error(f"serves {', '.join(served) or 'no model'}{wanted}")
        lengths.append(served[name])
    return str(name), min(filter(None, lengths), default=None)


def _ask(
    servers: Sequence[Server], *, model: str, texts: Sequence[str], sizes: list[int], tokens: int
) -> list[dict[int, list[Answer]]]:
    """Each server's answers by batch size. They take turns, so that a drift in speed hits both."""
    from tqdm import tqdm

    answers: list[dict[int, list[Answer]]] = [{size: [] for size in sizes} for _ in servers]
    batches = [(size, first) for size in sizes for first in range(0, len(texts), size)]
    for size, first in tqdm(batches, desc="Comparing", unit="batch", disable=None, leave=False):
        # A last, short batch is filled up with earlier prompts, whose answers are dropped.
        batch = [texts[index % len(texts)] for index in range(first, first + size)]
        for server, by_size in zip(servers, answers, strict=True):
            if first == 0:  # A host may compile kernels when it first meets a size.
                server.complete(model, batch, tokens=2)
            by_size[size] += server.complete(model, batch, tokens)[: len(texts) - first]
    return answers
