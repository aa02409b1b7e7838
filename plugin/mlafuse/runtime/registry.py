"""Registers ops with torch.library. Each checks its arguments, allocates, and calls a back end.

They are defined through Library.impl, which costs far less a call than `custom_op`.
An output that was not asked for is an empty tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse.runtime import backends, replay
from mlafuse.runtime.op import Op

LIBRARY = torch.library.Library("mlafuse", "FRAGMENT")


def shortcut(name: str, body: Callable[..., Any]) -> None:
    """Let calls of an op on ordinary tensors go straight to `body`, in compiled code too.

    The trip through the dispatcher and back into Python costs as much as the op itself. Whatever
    traces, by a tensor subclass or a mode, still takes it.
    """
    overload = getattr(torch.ops.mlafuse, name).default
    dispatch = overload._op

    def call(*arguments: Any, **keywords: Any) -> Any:
        if keywords or type(arguments[0]) is not Tensor or torch._C._len_torch_dispatch_stack():
            return dispatch(*arguments, **keywords)
        return body(*arguments)

    overload._op = call


def define(schema: str, body: Callable[..., Any], op: Op) -> None:
    """`body`'s first argument says whether to compute, or only to check and allocate."""
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    real = replay.replaying(partial(body, True), lambda device: backends.for_op(op.name, device))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mlafuse::{name}", partial(body, False), lib=LIBRARY)
    shortcut(name, real)
