"""Changes to a running SGLang engine, so that one engine serves for several measurements."""

import time

from nudging import nudge
from option_faults import plant

NUDGE = "nudge"


def accept():
    """Have `make` work. Call it in the scheduler, before the model loads."""
    from sglang.srt.managers.io_struct import RpcReqOutput
    from sglang.srt.managers.scheduler import Scheduler

    def handle_rpc_request(scheduler, request):
        if request.method == NUDGE:
            nudge(scheduler.tp_worker.model_runner.model.get_input_embeddings().weight.data)
        else:
            plant(request.method)
        return RpcReqOutput(success=True, message="")

    Scheduler.handle_rpc_request = handle_rpc_request


def make(engine, change):
    """Nudge the embedding, or plant one of `option_faults`, which no captured graph will have."""
    engine.collective_rpc(change)
    # The cache is not emptied while a step of the last request is still in flight.
    deadline = time.monotonic() + 10
    while not engine.flush_cache().success:
        assert time.monotonic() < deadline
