"""What the fork server of SGLang's CPU engines imports, so that no engine spends time on it."""

import gc
import multiprocessing

import sglang.srt.entrypoints.engine
import sglang.srt.models.registry  # noqa: F401

# Schedulers are forked too. The servers of test_launch.py spawn theirs, as SGLang does.
_set_start_method = multiprocessing.set_start_method
multiprocessing.set_start_method = lambda *_, **__: _set_start_method("fork", force=True)
gc.freeze()  # An engine collects garbage several times while it starts.
