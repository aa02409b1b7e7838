"""The real drivers on the CPU, where the profiler's operators stand for kernels."""

from torch.profiler import ProfilerActivity

from whole_step import sglang_driver, vllm_driver


class Vllm(vllm_driver.VllmDriver):
    activity = ProfilerActivity.CPU
    trace_categories = ("cpu_op",)


def _run_scheduler(*args, **kwargs):
    import sglang_on_cpu

    sglang_on_cpu.install()
    sglang_driver.run_scheduler(*args, **kwargs)


class Sglang(sglang_driver.SglangDriver):
    activity = "CPU"
    trace_categories = ("cpu_op",)
    scheduler = staticmethod(_run_scheduler)
