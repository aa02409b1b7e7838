"""A GPU worker whose FP8 cache has scales other than 1, set after the plugin has seen the model."""

from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    def load_model(self, **options):
        super().load_model(**options)
        for layer in self.get_model().modules():
            if hasattr(layer, "_k_scale"):
                layer._q_scale_float, layer._k_scale_float = 0.03, 0.07
                layer._q_scale.fill_(0.03)
                layer._k_scale.fill_(0.07)
                layer._k_scale_cpu.fill_(0.07)
