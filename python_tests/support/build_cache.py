"""Builds that the test processes share, and that outlast a run."""

import fcntl
import hashlib
import shutil
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build/tests"


def built_once(name, *, inputs, build):
    """A folder that `build(folder)` has filled. A change of the text `inputs` fills it anew."""
    folder, digest = FOLDER / name, hashlib.sha256(inputs.encode()).hexdigest()[:16]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / digest).exists():
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "unfinished").mkdir(parents=True)
            build(folder / "unfinished")
            (folder / "unfinished").rename(folder / digest)
    return folder / digest
