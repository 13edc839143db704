"""The user's cache folder, for what can be made again: file digests, exports, downloads."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """A subfolder of the cache, made if it is missing."""
    folder = Path(os.environ.get("FSTORE_CACHE") or platformdirs.user_cache_dir("fstore")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
