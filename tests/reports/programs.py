import os
import shutil

import pytest


def program(name):
    """A program's path. Without it the test is skipped, or in CI it fails."""
    path = shutil.which(name)
    if not path:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"There is no {name} on PATH.")
    return path
