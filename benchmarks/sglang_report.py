"""Print the results that sglang_engine.py saved."""

from typing import Any

BF16_CACHE = "stock with a BF16 cache"


def render(results: dict[str, Any], kernels: bool = False) -> str:
    """Markdown tables."""
    return str(results["machine"])
