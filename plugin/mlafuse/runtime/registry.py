"""Registers ops with torch.library. Library.impl costs far less a call than `custom_op` does."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlafuse.runtime import arguments, backends
from mlafuse.runtime.op import Op
from mlafuse.runtime.prepared import Prepared

LIBRARY = torch.library.Library("mlafuse", "FRAGMENT")
_MAX_PREPARED = 4096  # of about 2 kB each
_PLAIN = {type(None), bool, int, float, str, torch.dtype}  # quicker to rule out than by isinstance
_prepared: dict[tuple[Any, ...], Prepared] = {}


class Built(NamedTuple):
    """A checked call, and the op's results, not yet filled. One that was not asked for is empty."""

    call: Any
    size: int  # Nothing runs if this is 0. It is a number, since a test would bind traced graphs.
    result: Tensor | tuple[Tensor, ...] | None = None


def forget() -> None:
    """Drop every prepared launch."""
    _prepared.clear()


class TorchOp:
    """torch.ops.mlafuse.<name>, with `build`'s parameters, of which the first is a tensor.

    `build` checks and allocates, and computes nothing. So it is also the op's fake implementation.
    """

    def __init__(
        self,
        name: str,
        *,
        op: Op,
        build: Callable[..., Built],
        mutates: Collection[str] = (),
        returns: Any = None,
    ) -> None:
        self._op, self._build = op, build
        signature = inspect.signature(build)
        self._kinds = {
            key: None if parameter.annotation == Tensor | None else parameter.annotation
            for key, parameter in signature.parameters.items()
        }

        def fake(*values: Any) -> Any:
            return build(*values).result

        fake.__signature__ = signature.replace(return_annotation=returns)  # type: ignore[attr-defined]
        schema = torch.library.infer_schema(fake, mutates_args=mutates, op_name=name)
        LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
        LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mlafuse::{name}", fake, lib=LIBRARY)
        self._overload = getattr(torch.ops.mlafuse, name).default

    def __call__(self, **named: Any) -> Any:
        """Call the op with every argument, in `build`'s order.

        A trip through the dispatcher costs as much as the op, so it is only for tracers to see.
        """
        values = tuple(named.values())
        if (
            torch.compiler.is_compiling()
            or type(values[0]) is not Tensor
            or torch._C._len_torch_dispatch_stack()
            or torch.autograd._profiler_enabled()
        ):
            assert list(named) == list(self._kinds)
            arguments.of_kinds(named, self._kinds)
            return self._overload(*values)
        return self._run(*values)

    def _run(self, *values: Any) -> Any:
        backend = backends.for_op(self._op.name, values[0].device)
        facts: list[Any] = [self, backend]
        tensors, addresses = [], []
        for value in values:
            if type(value) in _PLAIN:
                facts.append(value)
            elif isinstance(value, Tensor):
                tensors.append(value)
                addresses.append(address := value.data_ptr())
                facts += value.shape, value.stride(), value.dtype, value.get_device(), address % 16
            else:  # a list of numbers, or what `of_kinds` is about to refuse
                facts.append(repr(value))
        key = tuple(facts)
        if prepared := _prepared.get(key):
            return prepared.run(tensors, addresses)

        named = dict(zip(self._kinds, values, strict=True))
        arguments.of_kinds(named, self._kinds)
        # An alias for each, so that one tensor given twice is still two arguments.
        aliases = {
            name: value.detach() for name, value in named.items() if isinstance(value, Tensor)
        }
        call, size, result = self._build(**named | aliases)
        ready = size and backend.prepare(self._op, call, tensors[0].device)
        if not ready:
            return result
        prepared = Prepared(ready, arguments=list(aliases.values()), result=result)
        del call, result, ready  # Free their memory before `run` allocates its own.
        if len(_prepared) >= _MAX_PREPARED:
            forget()
        _prepared[key] = prepared
        return prepared.run(tensors, addresses)
