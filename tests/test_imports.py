import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, sys
before = dict(os.environ)
import featurestore.cli
assert "numpy" not in sys.modules
featurestore.open, featurestore.InputError
assert dict(os.environ) == before
assert not {"torch", "onnxruntime", "PIL"} & set(sys.modules)

class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
            sys.exit()

sys.meta_path.insert(0, Watch())
import featurestore.engine.onnx.runtime.options
"""


@pytest.mark.slow
def test_importing_changes_nothing_and_onnx_runtime_loads_without_telemetry():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout == "1\n", done.stderr
