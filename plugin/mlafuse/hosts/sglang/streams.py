"""Independent kernels side by side, on the model's second stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.model_executor.runner import get_is_capture_mode


@contextlib.contextmanager
def side_stream(stream: Any) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """In a graph, a context whose kernels need not wait for those launched since this one began."""
    if stream is None or not get_is_capture_mode():
        yield contextlib.nullcontext()
        return
    stream.wait_stream(torch.cuda.current_stream())
    yield torch.cuda.stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
