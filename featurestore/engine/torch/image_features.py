"""Step 3: each picture passes through the vision tower once, whichever batch needs it first."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack

import torch

from featurestore.models.base import PackedModel, Picture, shapes


def features_of(model: PackedModel, pictures: Sequence[Picture], at_once: int) -> list[torch.Tensor]:
    """Each picture's features from the vision tower, which takes up to `at_once` pictures in a batch."""
    with ExitStack() as held:
        mine = [picture for picture in pictures if picture.lock.acquire(blocking=False)]
        for picture in mine:
            held.callback(picture.lock.release)
        _encode(model, mine, at_once)
    features = []
    for picture in pictures:
        with picture.lock:  # waits for another batch that was encoding it
            _encode(model, [picture], 1)
        assert picture.features is not None
        features.append(picture.features)
    return features


def _encode(model: PackedModel, pictures: Sequence[Picture], at_once: int) -> None:
    # Only pictures of one shape go together, since padding would change their features.
    by_shape: dict[Hashable, list[Picture]] = defaultdict(list)
    for picture in pictures:
        if picture.features is None:
            by_shape[shapes(picture.pixels)].append(picture)
    for alike in by_shape.values():
        for start in range(0, len(alike), at_once):
            batch = alike[start : start + at_once]
            for picture, features in zip(batch, model.encode_images(batch), strict=True):
                picture.features = features
