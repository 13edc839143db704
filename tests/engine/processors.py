"""What only some processors can run."""

import pytest
import torch

from featurestore.engine.torch.kernels.cpu_setup import has_onednn

needs_x86 = pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="needs oneDNN on x86-64")
