"""What the benchmark runs inside each engine."""

import time
from typing import Any

import torch

from models import VOCABULARY

# Name: requests, prompt tokens. One token is generated for the last; the others decode.
CASES = {f"decode {requests}": (requests, 256) for requests in (1, 8, 16, 64)}
CASES["prefill 4096"] = (1, 4096)
# With a draft model instead. Its three tokens are all rejected, so a step yields one as before.
VERIFY_CASES = {f"verify {4 * requests}": (requests, 256) for requests in (1, 8, 64)}
SPECULATION = {
    "method": "mtp",
    "num_speculative_tokens": 3,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.0] * 3,
}
_DECODE_STEPS = 24
_PREFILLS = 8


def _cases(llm: Any) -> dict[str, tuple[int, int]]:
    return VERIFY_CASES if llm.llm_engine.vllm_config.speculative_config else CASES


def _add(llm: Any, case: str, new_tokens: int) -> list[str]:
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    names = []
    for prompt in torch.randint(VOCABULARY, _cases(llm)[case]).tolist():
        names.append(f"{time.monotonic_ns()}")
        llm.llm_engine.add_request(names[-1], {"prompt_token_ids": prompt}, sampling)
    return names


def _drain(llm: Any) -> None:
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    torch.cuda.synchronize()


def _steps(llm: Any, case: str, around: Any) -> int:
    """Run only steps of this case inside the context `around`, and return how many."""
    if case.startswith("prefill"):
        with around:
            for _ in range(_PREFILLS):
                _add(llm, case, 1)
                _drain(llm)
        return _PREFILLS
    lead_in = 8  # more steps than the prompts take
    _add(llm, case, lead_in + _DECODE_STEPS + 4)
    for _ in range(lead_in):
        llm.llm_engine.step()
    torch.cuda.synchronize()
    with around:
        for _ in range(_DECODE_STEPS):
            llm.llm_engine.step()
        torch.cuda.synchronize()
    _drain(llm)
    return _DECODE_STEPS


class _Stopwatch:
    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds = -time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


def step_times(llm: Any) -> dict[str, float]:
    """Microseconds of wall clock for a whole step of each case."""
    times = {}
    for case in _cases(llm):
        watch = _Stopwatch()
        steps = _steps(llm, case, watch)
        times[case] = 1e6 * watch.seconds / steps
    return times


def load_profiler(_: Any) -> None:
    """Its first use takes seconds, which all engines can spend at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        torch.cuda.synchronize()


def kernel_traces(llm: Any) -> dict[str, list[tuple[str, float, float]]]:
    """For each case, every GPU kernel's name, start and end in microseconds."""
    traces = {}
    for case in _cases(llm):
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        _steps(llm, case, profiler)
        recording: Any = profiler.profiler
        events = recording.kineto_results.events()
        events = [each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda each: each.start_ns())
        origin = events[0].start_ns()
        traces[case] = [
            (each.name()[:160], (each.start_ns() - origin) / 1e3, (each.end_ns() - origin) / 1e3)
            for each in events
        ]
    return traces


def memory(llm: Any) -> dict[str, Any]:
    """MiB that torch holds at rest and at most during the cases, and what they ran on."""
    import vllm

    torch.cuda.reset_peak_memory_stats()
    step_times(llm)
    torch.cuda.empty_cache()  # the other engines need it
    versions = f"vLLM {vllm.__version__}, torch {torch.__version__}"
    return {
        "resting": torch.cuda.memory_allocated() / 2**20,
        "peak": torch.cuda.max_memory_allocated() / 2**20,
        "machine": f"{torch.cuda.get_device_name()}, {versions}",
    }
