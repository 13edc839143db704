"""Where a model's files are: a local folder, or one commit of a hub repository."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import xxhash

from featurestore.datasets import file_digests
from featurestore.errors import ModelError, reason_of, suggest
from featurestore.models.presets import presets

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Configs, vocabularies, code, and the small numbered modules of sentence-transformers.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.spm", "*.codes", "[0-9]_*/*"]
OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*"]
WEIGHT_NAMES = ["model.safetensors", "pytorch_model.bin"]  # in the order that transformers prefers


@dataclass
class Checkpoint:
    """A model's files. Those of a hub repository are downloaded when they are first needed."""

    source: str  # a hub id, or an absolute path
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: str | None = None  # a LoRA folder to apply over it

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    @cached_property
    def folder(self) -> Path:
        """A folder with everything but, perhaps, the weights."""
        folder = Path(self.source) if self.is_local else self._download(SMALL_FILES)
        if not folder.is_dir():
            raise ModelError(f"There is no model folder {self.source}. Put it back, or materialize with --weights NEW.")
        _check_self_contained(self.source, folder)
        if not self.is_local and (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
            raise ModelError(f"{self.source} is an adapter. Save it with `hf download`, and give --model that folder.")
        return folder

    def identity(self, rehash: bool = False) -> str:
        """How a recipe names these weights: REPO@COMMIT, or the digest of a folder."""
        if not self.is_local:
            return f"{self.source}@{self.folder.name}"
        patterns = [*SMALL_FILES, "*.safetensors", "*.bin"]
        files = sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})
        names = "\0".join(path.relative_to(self.folder).as_posix() for path in files).encode()
        digests = file_digests([str(path) for path in files], rehash=rehash)
        return "xxh3:" + xxhash.xxh3_128_hexdigest(names + b"".join(digest or b"" for digest in digests))

    def json(self, name: str) -> Any:
        """One of its JSON files; empty when there is none."""
        return _json(self.folder / name)

    def weight_files(self) -> list[Path]:
        """The files that hold the weights. The hub is asked only when no format is here whole."""
        formats = [self._files_of(name) for name in WEIGHT_NAMES]
        for shards in formats:
            if files := self._if_complete(shards):
                return files
        if not self.is_local:
            for shards in formats:
                self._download(shards, announce=True)
                if files := self._if_complete(shards):
                    return files
        raise ModelError(f"{self.source} has no {' or '.join(WEIGHT_NAMES)}, or a shard is missing. Fetch it again.")

    def _if_complete(self, names: list[str]) -> list[Path]:
        """These files' paths, or none if any is missing."""
        files = [self.folder / name for name in names]
        return files if all(file.exists() for file in files) else []

    def _files_of(self, name: str) -> list[str]:
        """The one file of this name, or else the shards that its index lists."""
        return [name] if (self.folder / name).exists() else _shards(self.folder, name) or [name]

    def _download(self, patterns: list[str], announce: bool = False) -> Path:
        """Fetch the files that match into the hub's cache, and give their folder. `announce` logs their size first."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        # Once the small files are here, the weights must come from the same commit.
        revision = self.folder.name if announce else self.revision
        wanted: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": OTHER_FORMATS}
        with _explained(self.source, self.revision):
            with disable_progress_bars():
                if not announce:
                    return Path(snapshot_download(self.source, **wanted))
                files = snapshot_download(self.source, dry_run=True, **wanted)
            if size := sum(file.file_size or 0 for file in files if file.will_download):
                log.info("Downloading %.2f GB of weights for %s.", size / 1e9, self.source)
            return Path(snapshot_download(self.source, **wanted))


def resolve_source(source: str) -> str:
    """A hub id as it is, or a folder's absolute path."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.is_dir() or not HUB_ID.fullmatch(source) else source


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Fetch the checkpoint again.") from error


def _shards(folder: Path, name: str) -> list[str]:
    return sorted(set(_json(folder / f"{name}.index.json").get("weight_map", {}).values()))


def _check_self_contained(source: str, folder: Path) -> None:
    """Refuse paths that lead out of the folder: loaders would follow them, past the weights' digest."""
    paths = [shard for name in WEIGHT_NAMES for shard in _shards(folder, name)]
    paths += [module.get("path", "") for module in _json(folder / "modules.json")]
    for path in map(PureWindowsPath, paths):  # which takes both kinds of slash
        if path.anchor or ".." in path.parts:
            raise ModelError(f"{source} points outside its own folder, to {path.as_posix()}. Fetch or save it again.")


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    """Turn a failure of the hub's client into an error that names the fix."""
    from huggingface_hub import errors

    try:
        yield
    except (OSError, errors.HFValidationError, errors.DryRunError) as error:
        # The hub's client wraps a refusal in "not in the cache".
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            problem = f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        elif isinstance(cause, errors.RevisionNotFoundError):
            problem = f"{repo} has no revision {revision!r}. Give --revision a branch, tag or commit."
        elif status in (401, 403, 404) and any(preset.source == repo for preset in presets().values()):
            problem = (
                f"The hub, or its mirror here, refuses {repo} (HTTP {status}). "
                "Run `hf auth login` if it is gated, or name a local copy with --weights DIR."
            )
        elif status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
            problem = (
                f"Unknown model {repo!r}: it is no preset, no folder and no public model on the hub. "
                f"{suggest(repo, presets())} For a private model, run `hf auth login`."
            )
        else:
            problem = f"Can't fetch {repo}: {reason_of(cause)}. Check the network, or name a local copy with --weights."
        raise ModelError(problem) from error
