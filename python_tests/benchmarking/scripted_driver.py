"""A driver without a host, whose launch's arguments say where it fails."""

import json
import os
import signal
from pathlib import Path

from whole_step.driver import Decoded, Driver
from whole_step.traces import Kernel


class Scripted(Driver):
    """A step takes a millisecond for each request, and a prefill a microsecond a token."""

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self._script, self._broken = job.launch.arguments, False
        self._play("start")
        if job.launch.plugin and "no_plan" not in self._script:
            print(f"mlafuse is strict: {os.environ['MLAFUSE_STRICT']}")
            print("INFO 01-01 00:00:00 [startup.py:1] mlafuse: the start-up checks took 1.5 s")
            layers = [{"fusions": {"rope_store": {"enabled": on}}} for on in (True, True, False)]
            Path(os.environ["MLAFUSE_PLAN_FILE"]).write_text(json.dumps({"layers": layers}))

    def _play(self, stage):
        match "raise" if self._broken else self._script.get(stage):
            case "raise" | "break" as action:
                self._broken |= action == "break"
                raise RuntimeError(f"a fault in {self.folder / 'config.json'}")
            case "exit":
                os._exit(3)
            case "hang":
                signal.pause()
            case "peek":
                print(f"saved so far: {json.dumps(json.loads(self._script['out'].read_text()))}")

    def describe(self):
        return {"host_version": "1", "torch_version": "2", "gpu": "None"}

    def time_decode(self, case):
        self._play(f"decode {case.key}")
        return super().time_decode(case)

    def prefill(self, prompts):
        self._play(f"prompt {len(prompts[0])}")
        print(f"prefilling {len(prompts)} of {len(prompts[0])} tokens")
        return self._script.get("cached", len(prompts[0]))

    def decode(self, prompts, *, steps):
        self._play("step")
        step_ends = [step * len(prompts) / 1e3 for step in range(steps)]
        return Decoded(step_ends=step_ends, tokens=self._script.get("tokens", [2, 3]))

    def trace_decode(self, prompts):
        return [Kernel("gemm", 0.0, 1.0, 0)]

    def trace_prefills(self, prompts):
        self._play("busy time")
        names = "gemm", "void at::native::vectorized_elementwise_kernel<4, at::native::cosh_kernel"
        return [
            Kernel(name, 1e5 * (2 * turn + place), len(prompt), 0)
            for turn, prompt in enumerate(prompts)
            for place, name in enumerate(names)
        ]

    def release_memory(self):
        pass

    def memory_at_rest(self):
        return {"allocated": 1.0, "reserved": 2.0}
