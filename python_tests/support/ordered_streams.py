"""CUDA's streams and events for a posing host. They only keep what a launch comes after."""

import contextlib
from unittest.mock import patch

import torch


class Stream:
    """`done` names the launches that are complete before this stream's next one begins."""

    def __init__(self):
        self.done = set()

    def record_event(self):
        return frozenset(self.done)

    def wait_event(self, event):
        self.done |= event

    def wait_stream(self, other):
        self.done |= other.done


class Order:
    """`before` has, for each launch that was noted, the launches that it waits for."""

    def __init__(self):
        self.before, self._current = {}, Stream()

    def note(self, name):
        """A launch of this name goes to the current stream."""
        self.before[name] = sorted(self._current.done)
        self._current.done.add(name)

    def installed(self):
        """A context in which torch switches between such streams."""
        return patch.multiple(torch.cuda, stream=self._on, current_stream=lambda: self._current)

    @contextlib.contextmanager
    def _on(self, stream):
        with patch.object(self, "_current", stream):
            yield
