"""Mixed traffic for a server of either host, and what the server must show under it.

A bias forces each request's output to one token, so that every engine scores the same text.
"""

import asyncio
import os
import random
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

WAVES, FIRST_TOKEN = 3, 64  # lower token ids are left for probes
_SAMPLE = 8  # one request in so many also goes to stock engines


class Request(NamedTuple):
    prompt: list
    forced: int
    steps: int
    cancelled: bool  # after its first token


def traffic(count, longest, vocabulary):
    """Three requests in four start with some of a shared prefix, and one in ten is cancelled.

    Each wave opens with short prompts and long answers, which a host admits and cannot keep.
    """
    generator = random.Random(0)

    def tokens(length):
        return generator.choices(range(FIRST_TOKEN, vocabulary), k=length)

    def length(most):
        return round(most ** generator.random())

    prefixes = [[]] + [tokens(longest // 2) for _ in range(3)]
    requests = []
    for index in range(count):
        prompt = generator.choice(prefixes)[: generator.randrange(longest // 2)]
        prompt += tokens(length(longest // 3))
        steps, cancelled = 1 + length(longest // 8), generator.random() < 0.1
        burst = index % (count // WAVES) < count // 50
        if burst or cancelled:
            prompt, steps = prompt[-4:] if burst else prompt, longest // 8
        requests.append(Request(prompt, *tokens(1), steps, cancelled))
    return requests


def sample(requests):
    """By index. They are spread over the whole run."""
    return {
        i: request
        for i, request in enumerate(requests)
        if i % _SAMPLE == 0 and not request.cancelled
    }


async def run(send, requests, clients, memory_log=None):
    """`send`'s result for each request, and the idle server's MiB after each wave."""
    turns, results, memory = asyncio.Semaphore(clients), [], []

    async def client(request):
        async with turns:
            return await send(request)

    size = len(requests) // (WAVES if memory_log else 1)
    for start in range(0, len(requests), size):
        results += await asyncio.gather(*map(client, requests[start : start + size]))
        if memory_log:
            await asyncio.sleep(1)
            memory.append([int(size) >> 20 for size in memory_log.read_text().split()[-2:]])
    return results, memory


def watch_memory():
    """Have this process note the bytes that it holds, on the GPU and in all, in $MEMORY_LOG."""

    def watch():
        with Path(os.environ["MEMORY_LOG"]).open("a", buffering=1) as log:
            while True:
                log.write(f"{torch.cuda.memory_allocated()} {psutil.Process().memory_info().rss}\n")
                time.sleep(0.25)

    threading.Thread(target=watch, daemon=True).start()


def _distance(one, other):
    differences = [torch.tensor(one[i]) - torch.tensor(other[i]) for i in other]
    return float(torch.cat(differences).abs().mean())


def assert_sound(requests, scores, memory, counts, stock, other):
    """`scores` has a number for each step of each request; `stock` and `other` for the sample."""
    found, noise = _distance(scores, stock), _distance(other, stock)
    print(f"\n{len(requests)} requests: {counts}; {found / noise:.2f} x {noise:.4f}; MiB {memory}")
    for request, steps in zip(requests, scores, strict=True):
        assert request.cancelled or len(steps) == request.steps
        assert torch.tensor(steps).isfinite().all()
    assert all(counts.values())
    assert found <= 2 * noise
    # The first wave compiles kernels and fills the hosts' own tables.
    (gpu, whole), (last_gpu, last_whole) = memory[0], memory[-1]
    assert last_gpu <= gpu + 8 and last_whole <= 1.05 * whole
