"""Counting the vectors on their way to the store."""

from dataclasses import dataclass

import numpy as np

from featurestore.store.features.parts import PartWriter


@dataclass
class CountingSink:
    writer: PartWriter
    computed: int = 0

    def add(self, digests: np.ndarray, vectors: dict[str, np.ndarray], cut: np.ndarray) -> None:
        self.writer.add(digests, vectors, cut)
        self.computed += len(digests)

    def skip(self, digest: bytes, reason: str) -> None:
        self.writer.skip(digest, reason)
