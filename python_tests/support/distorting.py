"""Plants a fault between an op and a back end's kernels."""

from unittest.mock import patch

from mlafuse.runtime.layout import split


def launch_now(ready):
    """Run a launch on the very tensors that it names."""
    (params, _, before), start = ready
    if before:
        before()
    start(tensor.data_ptr() for tensor in split(params)[1].values())


def distorted(backend_class, op_name, distort):
    """A context in which this back end runs `distort(call)` for the op, or nothing for None."""
    prepare = backend_class.prepare

    def wrong(self, op, call, device):
        if op.name != op_name:
            return prepare(self, op, call, device)
        if (call := distort(call)) is not None:
            launch_now(prepare(self, op, call, device))
        return None

    return patch.object(backend_class, "prepare", wrong)
