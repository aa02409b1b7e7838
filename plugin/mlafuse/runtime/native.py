"""The native back end."""

from functools import partial
from typing import Any

import torch

from mlafuse.runtime.library import Library
from mlafuse.runtime.op import Op, Target
from mlafuse.settings import Backend


class Native:
    """The kernels of one build of csrc."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def run(self, op: Op, call: Any, device: torch.device) -> None:
        """Launch the op's kernels on torch's current stream."""
        launch = partial(self.library.launch, op.entry, device)
        op.launch(call, Target(Backend.NATIVE, has_mma=self.library.has_mma, launch=launch))
