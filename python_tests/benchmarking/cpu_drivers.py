"""The real drivers on the CPU, where the profiler's operators stand for kernels."""

from torch.profiler import ProfilerActivity

from whole_step import sglang_driver, sglang_scheduler, vllm_driver


class Vllm(vllm_driver.VllmDriver):
    activity = ProfilerActivity.CPU
    allocator = "vllm.v1.worker.cpu.attn_utils"
    trace_categories = ("cpu_op",)
    steps_a_sample = 1

    def __init__(self, job, folder):
        """vLLM's CPU platform turns the prefix cache off for MLA."""
        from vllm.platforms.cpu import CpuPlatform

        original = CpuPlatform.check_and_update_config

        def check_and_update_config(config):
            original(config)
            config.cache_config.enable_prefix_caching = True

        CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)
        super().__init__(job, folder)


def _run_scheduler(*args, **kwargs):
    import sglang_on_cpu

    sglang_on_cpu.install()
    sglang_scheduler.run(*args, **kwargs)


class Sglang(sglang_driver.SglangDriver):
    activity = "CPU"
    trace_categories = ("cpu_op",)
    steps_a_sample = 1
    scheduler = staticmethod(_run_scheduler)
