"""A running server's plan as a file, for bug reports."""

import json
import logging
from pathlib import Path

from mlafuse.explain.prediction import Explanation


def save(explanation: Explanation, name: str, stage: int, log: logging.Logger) -> None:
    """Write what `explain --json` prints. Pipeline stages after the first add their number."""
    path = Path(f"{name}.{stage}" if stage else name)
    try:
        path.write_text(json.dumps(explanation.as_json(), indent=2) + "\n")
    except OSError as error:  # No reason to lose a server that has loaded its model.
        log.warning("mlafuse: MLAFUSE_PLAN_FILE: the plan was not saved: %s", error)
