"""A driver without a host, whose launch's arguments say where it fails."""

import json
import os
import signal
from pathlib import Path

from whole_step.driver import Driver
from whole_step.traces import Kernel


class Scripted(Driver):
    def __init__(self, job, folder):
        super().__init__(job, folder)
        self._script = job.launch.arguments
        self._play("start")
        if job.launch.plugin and "no_plan" not in self._script:
            print(f"mlafuse is strict: {os.environ['MLAFUSE_STRICT']}")
            print("INFO 01-01 00:00:00 [startup.py:1] mlafuse: the start-up checks took 1.5 s")
            layers = [{"fusions": {"rope_store": {"enabled": on}}} for on in (True, True, False)]
            Path(os.environ["MLAFUSE_PLAN_FILE"]).write_text(json.dumps({"layers": layers}))

    def _play(self, stage):
        match self._script.get(stage):
            case "raise":
                raise RuntimeError(f"a fault in {self.folder / 'config.json'}")
            case "exit":
                os._exit(3)
            case "hang":
                signal.pause()
            case "peek":
                print(f"saved so far: {json.dumps(json.loads(self._script['out'].read_text()))}")

    def start(self):
        return {"host_version": "1", "torch_version": "2", "gpu": "None"}

    def warm_up(self):
        return self._script.get("tokens", [2, 3])

    def time_decode(self):
        self._play("decode")
        return {size: [float(size)] for size in self.rank.batch_sizes}

    def trace_decode(self):
        return [Kernel("gemm", 0.0, 1.0, 0)]

    def trace_prefills(self, count):
        self._play("prefill")
        return [Kernel("gemm", 0.0, 1000.0 * count, 0)]
