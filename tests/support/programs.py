"""Programs that some tests need."""

import os
import shutil
import time

import pytest


def need(program):
    """The program's path. Without it the test is skipped, but in CI it fails."""
    if path := shutil.which(program):
        return path
    if os.environ.get("PERSIST3_REQUIRE_SERVERS"):
        pytest.fail(f"{program} is not installed")
    pytest.skip(f"{program} is not installed")


def eventually(condition, patience=30):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value
