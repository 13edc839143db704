"""Putting an encoder into a package for the engine: by its pinned revision, or as a copy of its files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from featurestore.models.checkpoint import SMALL_FILES, Checkpoint
from featurestore.models.networks import adapters
from featurestore.models.settings import ModelSettings
from featurestore.serving.packages.manifest import ADAPTER, WEIGHTS

PICKLES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")


def packaged_settings(settings: ModelSettings, folder: Path, copy: bool) -> ModelSettings:
    """Settings that name no path of this machine. An adapter is always copied, and the weights if `copy`."""
    recipe = settings.recipe
    if copy:
        checkpoint = settings.checkpoint()
        weights = checkpoint.weight_files() if (checkpoint.folder / "config.json").exists() else []
        small = [file for pattern in SMALL_FILES for file in checkpoint.folder.glob(pattern) if file.is_file()]
        _copy(checkpoint.folder, [*small, *(weights or checkpoint.folder.glob("*.safetensors"))], folder / WEIGHTS)
        recipe = replace(recipe, weights=Checkpoint(str((folder / WEIGHTS).absolute())).identity())
    if settings.adapter:
        source = Path(settings.adapter)
        files = [source / name for name in (adapters.CONFIG, *adapters.WEIGHTS) if (source / name).exists()]
        _copy(source, files, folder / ADAPTER)
        recipe = replace(recipe, adapter=adapters.adapter_identity(str((folder / ADAPTER).absolute())))
    return replace(
        settings,
        origin=settings.name,
        source=WEIGHTS if copy else settings.source,
        adapter=settings.adapter and ADAPTER,
        recipe=recipe,
    )


def _copy(source: Path, files: list[Path], target: Path) -> None:
    """Copy a checkpoint's files. Pickled weights become safetensors, and any other pickle is left behind."""
    for file in dict.fromkeys(files):
        name = file.relative_to(source).as_posix()
        copy = target / _safe_name(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if copy == target / name:
            if file.suffix not in PICKLES:
                shutil.copyfile(file, copy)
        elif source / _safe_name(name) in files:
            continue  # the checkpoint has both formats
        elif file.suffix == ".json":
            index = json.loads(file.read_bytes())
            index["weight_map"] = {tensor: _safe_name(shard) for tensor, shard in index["weight_map"].items()}
            copy.write_text(json.dumps(index))
        else:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
            # Tied tensors share memory, which safetensors refuses.
            save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, copy, {"format": "pt"})


def _safe_name(name: str) -> str:
    """What a file of pickled weights, or their index, is called in safetensors. Any other name stays."""
    if name.endswith((".bin", ".bin.index.json")) and ("pytorch_model" in name or "adapter_model" in name):
        return name.replace("pytorch_model", "model").replace(".bin", ".safetensors")
    return name
