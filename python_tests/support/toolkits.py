"""A missing toolkit skips a test, except in CI."""

import os

import pytest


def require(name, find):
    """What `find` returns, unless that is nothing or an ImportError."""
    try:
        found = find()
    except ImportError:
        found = None
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
