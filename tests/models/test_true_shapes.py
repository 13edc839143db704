"""Each preset at its true shape, on the meta device."""

import json
import math
import struct

import pytest
import torch
from safetensors.torch import load_file

from featurestore import FstoreError
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks import memory
from featurestore.models.presets import Preset
from featurestore.models.settings import ModelOptions, resolve_settings
from tests.checkpoints.true_shapes import SHARD, sharded, tensor_shapes, write_config
from tests.models.tiny import CPU, settings_of

pytestmark = pytest.mark.slow

PARAMETERS = {
    "qwen-vl": 7_721_324_544 + 1_935_610_624,
    "qwen-7b": 7_721_324_544,
    "vit-bigg": 1_844_907_264,
    "idefics2": 8_402_768_112,
    "mistral": 7_241_732_096,
    "paligemma": 2_924_351_216,
    "paligemma-pt-224": 2_923_466_480,
    "gemma": 2_506_172_416,
    "qwen2.5-vl": 8_292_166_656,
}
# Tensors and bytes. The original Qwen's are from the published checkpoints' indexes.
FILES = {
    "qwen-vl": (853, 19_313_870_336),
    "qwen-vl-int4": (1461, 9_731_786_240),
    "qwen-7b": (259, 15_442_649_088),
    "qwen-7b-int4": (867, 5_860_564_992),
}
# The others' tensors are counted from their architectures: layers × the tensors of a layer + those outside the layers.
MISTRAL = 32 * 9 + 3
GEMMA = 18 * 9 + 2
SIGLIP = 27 * 16 + 5
TENSORS = {
    "mistral": MISTRAL,
    "gemma": GEMMA,
    "paligemma": GEMMA + SIGLIP + 2,
    "paligemma-pt-224": GEMMA + SIGLIP + 2,
    "idefics2": MISTRAL + SIGLIP + (3 * 10 + 5),
    "qwen2.5-vl": (28 * 12 + 3) + (32 * 12 + 6),
}
FILES |= {preset: (count, 2 * PARAMETERS[preset]) for preset, count in TENSORS.items()}
FILES["vit-bigg"] = ((48 * 16 + 8) + (32 * 16 + 5) + 1, 2 * 2_539_567_105)  # the files hold both towers


def hollow(preset, folder):
    """A checkpoint of sparse files, whose tensors take no disk. Gives their number and their bytes."""
    index = {}
    total = 0
    for number, shapes in enumerate(sharded(tensor_shapes(write_config(preset, folder)), SHARD)):
        header = {}
        end = 0
        for name, shape in shapes.items():
            kind, size = ("I32", 4) if name.endswith(("qweight", "qzeros", "g_idx")) else ("BF16", 2)
            start = end
            end += size * math.prod(shape)
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
        index = index | dict.fromkeys(shapes, f"{number}.safetensors")
        total = total + end
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return len(index), total


@pytest.mark.parametrize("preset", FILES)
def test_every_published_tensor_finds_its_place(tmp_path, monkeypatch, preset):
    def shapes_only(file):
        return {name: tensor.to("meta") if tensor.ndim > 1 else tensor for name, tensor in load_file(file).items()}

    monkeypatch.setattr("featurestore.models.qwen.tensors.load_file", shapes_only)
    monkeypatch.setattr(Checkpoint, "identity", lambda self, rehash=False: "xxh3:0")  # or it hashes gigabytes of zeros
    assert hollow(preset, tmp_path) == FILES[preset]
    model = settings_of(preset, tmp_path, precision="bf16").open()
    model.with_head = preset != "vit-bigg"
    model.load(torch.device("meta"))  # refuses a tensor that is missing, misshapen or unused
    if preset in PARAMETERS:
        assert (model.generator or model.network).num_parameters() == PARAMETERS[preset]


@pytest.mark.parametrize("preset", ["qwen-vl", "idefics2", "qwen2.5-vl", "mistral"])
def test_a_7b_folder_defaults_to_nf4_which_fits_12_gb(tmp_path, monkeypatch, preset):
    write_config(preset, tmp_path)
    monkeypatch.setattr(memory, "free_memory", lambda device: 11.3e9)
    settings = resolve_settings("mine", Preset("", str(tmp_path)), None, ModelOptions())
    assert settings.recipe.precision == "nf4"
    with pytest.raises(FstoreError, match=r"has no model\.safetensors"):  # past the check of memory
        settings.open().load(CPU)
    with pytest.raises(FstoreError, match=r"needs \d+\.\d GB in bf16.* 11\.3 GB free\. Use precision=.(nf4|int8)"):
        settings_of(preset, tmp_path, precision="bf16").open().load(CPU)
