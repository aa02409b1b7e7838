"""Plants a fault between an op and a back end's kernels."""

from unittest.mock import patch


def distorted(backend_class, op_name, distort):
    """A context in which this back end runs `distort(call)` for the op, or nothing for None."""
    run = backend_class.run

    def wrong(self, op, call, device):
        if op.name != op_name or (call := distort(call)) is not None:
            run(self, op, call, device)

    return patch.object(backend_class, "run", wrong)
