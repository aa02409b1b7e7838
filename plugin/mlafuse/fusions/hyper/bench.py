"""What `mlafuse bench` times of `hyper_connection`."""

from typing import Any

import torch

from mlafuse.fusions.hyper import op
from mlafuse.fusions.hyper.spec import HYPER_CONNECTION
from mlafuse.fusions.hyper.trial import random_arguments
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import Contender, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["hyper_connection"] if HYPER_CONNECTION.name in work.planned else []


def arguments_of(given: Inputs) -> dict[str, Any]:
    """The op's arguments for a batch, which has weights of its own. The first call makes them."""
    if HYPER_CONNECTION.name not in given.made:
        work = given.work
        assert work.layer and work.layer.hyper
        given.made[HYPER_CONNECTION.name] = random_arguments(
            Scratch(work.device, torch.bfloat16, work.fp8),
            tokens=given.tokens,
            hidden=work.layer.hidden_size,
            iterations=work.layer.hyper.sinkhorn_iterations,
        )
    arguments: dict[str, Any] = given.made[HYPER_CONNECTION.name]
    return arguments


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def hyper_connection(self, given: Inputs) -> Any:
        """One boundary with its norm, on `arguments_of(given)`."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse. It also takes batches past the hooks' limit, so that the limit can be measured."""

    def hyper_connection(self, given: Inputs) -> Any:
        return op.hyper_connection(**arguments_of(given), settled=True)
