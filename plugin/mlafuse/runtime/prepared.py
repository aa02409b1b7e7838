"""A launch apart from its tensors, so that it serves every call with the same shapes.

Checking a call and filling its struct take Python several times as long as a host's own launch, and
outside CUDA graphs the CPU is what holds a step up. Both depend only on shapes, strides, types,
alignment and plain arguments, which all layers of a step share. The first call runs through here
like any later one, so the two cannot differ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse.runtime.layout import layout_of, split
from mlafuse.runtime.op import Ready


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    size, strides = tuple(like.shape), like.stride()
    return partial(torch.empty_strided, size, strides, dtype=like.dtype, device=like.device)


class Prepared:
    """Knows each tensor by its place among the arguments, results and scratch, and keeps none."""

    def __init__(self, ready: Ready, *, arguments: list[Tensor], result: Any) -> None:
        (params, scratch, before), self._start = ready
        self._single = isinstance(result, Tensor)
        results = (result,) if self._single else result or ()
        self._results = len(results)
        made = *results, *scratch
        # An empty tensor holds nothing, so all calls can share it.
        self._shared: list[Any] = [None if new.numel() else new for new in made]
        self._allocators = [(at, _allocator(new)) for at, new in enumerate(made) if new.numel()]
        places = {id(tensor): place for place, tensor in enumerate((*arguments, *made))}

        def place_of(name: str, tensor: Tensor) -> int:
            if id(tensor) not in places:
                raise TypeError(f"{name} is no argument, result or scratch tensor of its op")
            return places[id(tensor)]

        fields, (_, tensors) = layout_of(params).fields, split(params)
        self._places = [place_of(fields[index].name, tensor) for index, tensor in tensors.items()]
        self._before = before and before.func
        keywords = before.keywords.items() if before else ()
        self._keywords = {name: place_of(name, tensor) for name, tensor in keywords}

    def run(self, arguments: list[Tensor], addresses: list[int]) -> Any:
        """Allocate, launch and return the results. `addresses` are those of `arguments`."""
        made = self._shared.copy()
        for at, allocate in self._allocators:
            made[at] = allocate()
        if self._before:
            tensors = arguments + made
            self._before(**{name: tensors[place] for name, place in self._keywords.items()})
        addresses += map(Tensor.data_ptr, made)
        self._start(map(addresses.__getitem__, self._places))
        return made[0] if self._single else tuple(made[: self._results]) or None
