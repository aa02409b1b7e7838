"""Reading and editing Inductor's post-grad graphs, whose nodes carry fake tensors."""

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
_RESHAPES = (aten.reshape.default, aten.view.default)


def value(node: fx.Node) -> Any:
    """The fake tensor, or tuple of them, that a node yields."""
    return node.meta["val"]


def match(node: Any, pattern: Any, bound: dict[str, Any]) -> bool:
    """Whether `node` is the root of `pattern`, filling `bound`.

    A pattern is a tuple of an op and its arguments' patterns; a string, which binds anything but
    the same thing throughout; or a constant.
    """
    if isinstance(pattern, str):
        return bool(bound.setdefault(pattern, node) == node)
    if not isinstance(pattern, tuple):
        return bool(node == pattern)
    target, *arguments = pattern
    return (
        isinstance(node, fx.Node)
        and node.target == target
        and not node.kwargs.keys() - {"memory_format"}
        and len(node.args) == len(arguments)
        and all(match(*pair, bound) for pair in zip(node.args, arguments, strict=True))
    )


def before_reshapes(node: fx.Node) -> fx.Node:
    """The node of which `node` is only a reshaping."""
    while node.target in _RESHAPES:
        node = node.all_input_nodes[0]
    return node


def output(node: fx.Node, index: int) -> fx.Node | None:
    """The node that takes one result of a multi-output node, if that result is used."""
    picks = (user for user in node.users if user.target is operator.getitem)
    return next((user for user in picks if user.args[1] == index), None)


def spent(node: fx.Node) -> fx.Node | None:
    """The matrix that `node` is or reshapes, if the one reader of `node` may overwrite it."""
    width = value(node).shape[-1]
    while node.target in _RESHAPES and len(node.users) == 1:
        node = node.all_input_nodes[0]
    tensor = value(node)
    own = node.op == "call_function" and len(node.users) == 1 and not tensor._is_view()
    return node if own and tensor.shape[1:] == (width,) and tensor.is_contiguous() else None


def refresh(node: fx.Node) -> fx.Node:
    """Work out what a new or changed node yields."""
    assert callable(node.target)
    arguments, keywords = fx.map_arg((node.args, node.kwargs), value)
    fake_mode = torch._guards.detect_fake_mode((arguments, keywords))
    assert fake_mode
    with fake_mode:
        node.meta["val"] = node.target(*arguments, **keywords)
    # Inductor keeps an op's input strides only if it finds them recorded here.
    node.meta["eager_input_vals"] = (arguments, dict(keywords))
    return node


def call(graph: fx.Graph, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
    """Add a call at the graph's insertion point."""
    return refresh(graph.call_function(target, arguments, keywords))


def reshape(node: fx.Node, shape: Any) -> fx.Node:
    """`node` in `shape`, of which at most one size is symbolic."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if len(sizes) == value(node).dim() == 2 and sizes[1] == value(node).shape[1]:
        return node
    return call(node.graph, aten.reshape.default, node, sizes)


def substitute(old: fx.Node | None, new: fx.Node) -> None:
    """Have the readers of `old`, if any, read `new` in the same shape."""
    if old is not None:
        with old.graph.inserting_before(old):
            old.replace_all_uses_with(reshape(new, value(old).shape))
