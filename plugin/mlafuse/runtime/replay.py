"""Repeats an op's launch without repeating its checks and packing.

In Python those cost several times what a host's own launch does, and outside CUDA graphs the CPU is
what holds a step up. They depend only on shapes, strides, types, alignment and plain arguments,
which all layers of a step share. So the first such call is recorded, and a later one allocates the
same outputs and writes its own addresses into the recorded parameters. No address is kept.
"""

from array import array
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_MAX_RECIPES = 4096  # of about 2 kB each
_PLAIN = {type(None), bool, float, str, torch.dtype}  # quicker to rule out than by isinstance
_Launch = Callable[[bytes], None]


@dataclass
class _Recording:
    addresses: list[int] = field(default_factory=list)
    launches: list[tuple[_Launch, bytes] | None] = field(default_factory=list)


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_recipes: dict[object, "_Recipe"] = {}


def address(tensor: Tensor) -> int:
    """The address to pack for `tensor`."""
    pointer = tensor.data_ptr() if tensor.numel() else 0
    if pointer and (recording := _recording.get()):
        recording.addresses.append(pointer)
    return pointer


def launched(launch: _Launch, params: bytes) -> None:
    """Note a launch, which `launch(params)` would repeat."""
    if recording := _recording.get():
        recording.launches.append((launch, params))


def other_work() -> None:
    """Note that this call does more than launch a kernel, so it must always run in full."""
    if recording := _recording.get():
        recording.launches.append(None)


def forget() -> None:
    """Drop every recording."""
    _recipes.clear()


@dataclass(frozen=True)
class _Recipe:
    launch: _Launch
    words: "array[int]"
    places: tuple[tuple[int, int], ...]  # a word, and whose address it takes: inputs, then outputs
    outputs: tuple[Tensor | tuple[Any, ...], ...]  # an empty tensor, or how to allocate one
    single: bool

    def run(self, pointers: list[int]) -> Any:
        outputs = [
            torch.empty_strided(each[0], each[1], dtype=each[2], device=each[3])
            if type(each) is tuple
            else each
            for each in self.outputs
        ]
        pointers += map(Tensor.data_ptr, outputs)  # type: ignore[arg-type]
        words = self.words[:]
        for word, owner in self.places:
            words[word] = pointers[owner]
        self.launch(words.tobytes())
        return outputs[0] if self.single else tuple(outputs) or None


def replaying(
    body: Callable[..., Any], backend: Callable[[torch.device], object]
) -> Callable[..., Any]:
    """`body`, an op whose first argument is a tensor, with its launches recorded and repeated."""

    def op(*arguments: Any) -> Any:
        facts: list[object] = [body, backend(arguments[0].device)]
        pointers = []
        for each in arguments:
            if type(each) in _PLAIN:
                facts.append(each)
            elif isinstance(each, Tensor):
                pointers.append(pointer := each.data_ptr())
                facts += each.shape, each.stride(), each.dtype, each.get_device(), pointer % 16
            else:
                facts.append(tuple(each) if isinstance(each, list) else each)
        key = tuple(facts)
        if recipe := _recipes.get(key):
            return recipe.run(pointers)
        token = _recording.set(recording := _Recording())
        try:
            result = body(*arguments)
        finally:
            _recording.reset(token)
        if recipe := _recipe(recording, pointers, result):
            if len(_recipes) >= _MAX_RECIPES:
                forget()
            _recipes[key] = recipe
        return result

    return op


def _recipe(recording: _Recording, pointers: list[int], result: Any) -> _Recipe | None:
    """None unless the call was one launch, each of whose addresses is one tensor's beyond doubt."""
    if len(recording.launches) != 1 or recording.launches[0] is None:
        return None
    launch, params = recording.launches[0]
    single = isinstance(result, Tensor)
    outputs = (result,) if single else result or ()
    pointers, words = pointers + [each.data_ptr() for each in outputs], array("Q", params)
    known = {*recording.addresses, *pointers} - {0}
    found = [i for i, word in enumerate(words) if word in known]
    if len(found) != len(recording.addresses) or any(pointers.count(words[i]) != 1 for i in found):
        return None
    places = tuple((i, pointers.index(words[i])) for i in found)
    for i in found:
        words[i] = 0
    allocations = tuple(
        (each.shape, each.stride(), each.dtype, each.device) if each.numel() else each
        for each in outputs
    )
    return _Recipe(launch, words, places, allocations, single)
