"""Each preset's checkpoint, tiny and random, written once."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from featurestore.models.presets import presets
from featurestore.models.settings import ModelOptions, resolve_settings
from tests.checkpoints.true_shapes import write_checkpoint

HOME = tempfile.TemporaryDirectory(prefix="fstore-presets-")
CPU = torch.device("cpu")


@cache
def checkpoint(preset):
    return write_checkpoint(preset, Path(HOME.name) / preset, tiny=True)


def settings_of(preset, weights=None, **options):
    return resolve_settings(
        preset, presets()[preset], None, ModelOptions(weights=weights or checkpoint(preset), **options)
    )


def tensors_of(folder):
    shards = [load_file(file) for file in folder.glob("*.safetensors")] + list(map(torch.load, folder.glob("*.bin")))
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


def replace_tensors(folder, tensors):
    for file in [*folder.glob("*model*-of-*"), *folder.glob("*.index.json")]:
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
