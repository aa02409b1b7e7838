"""What `mlafuse bench` times of `decode_attention`."""

from torch import Tensor

from mlafuse.fusions.attention import limits, op
from mlafuse.fusions.attention.call import Context
from mlafuse.runtime.workload import Contender, Inputs, Workload

SOFTMAX_SCALE = 0.1


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["decode_attention"] if work.context else []


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def decode_attention(self, given: Inputs) -> Tensor:
        """Dense attention for one token of each request, and W_UV."""
        raise NotImplementedError


class Ours(Steps):
    """mlafuse."""

    def decode_attention(self, given: Inputs) -> Tensor:
        if given.tokens > limits.HOOK_TOKENS:
            raise NotImplementedError
        (query, w_uv), (cache, table, lengths) = given.absorbed, given.contexts
        out = query.new_empty(*query.shape[:2], w_uv.shape[2])
        op.decode_attention(
            query,
            cache,
            Context(table=table, lengths=lengths),
            layout=self.work.layout,
            scale=given.one,
            softmax_scale=SOFTMAX_SCALE,
            w_uv=w_uv,
            out=out,
        )
        return out
