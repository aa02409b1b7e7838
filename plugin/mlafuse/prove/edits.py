"""Changes to a host's objects that can be taken back, so that a hook can be tried and withdrawn."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


class Edits(contextlib.ExitStack):
    """An undo log. Leaving its `with` block undoes every change, unless `keep` was called."""

    def set(self, owner: Any, **attributes: Any) -> None:
        """Set plain attributes of an instance. One that it lacked is deleted again by the undo."""
        own = vars(owner)
        for name, value in attributes.items():
            if name in own:
                self.callback(own.__setitem__, name, own[name])
            else:
                self.callback(own.pop, name, None)
            own[name] = value

    def set_class(self, owner: Any, subclass: type) -> None:
        """Make `owner` an instance of `subclass`."""
        self.callback(setattr, owner, "__class__", type(owner))
        owner.__class__ = subclass

    def before_forward(self, module: torch.nn.Module, hook: Callable[..., Any]) -> None:
        """Register a forward pre-hook."""
        self.callback(module.register_forward_pre_hook(hook).remove)

    def keep(self) -> None:
        """Make the changes so far permanent."""
        self.pop_all()
