"""Generated vectors for the searches to be raced on."""

from collections.abc import Iterator

import numpy as np

TOPICS = 2000
FIELDS = 40
BLOCK = 20_000


def pooled_states(rows: int, width: int, seed: int) -> np.ndarray:
    """Uneven scales around a large offset, with no clusters."""
    scale, offset = np.random.default_rng(0).lognormal(size=(2, width)).astype(np.float32)
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32) * scale + 10 * offset


def sentence_blocks(rows: int, width: int, seed: int) -> Iterator[np.ndarray]:
    """Unit vectors like a sentence encoder's: overlapping topics of Zipf's sizes, with a spectrum that decays."""
    world = np.random.default_rng(0)
    basis = np.linalg.qr(world.standard_normal((width, width)))[0].astype(np.float32)
    spectrum = (np.arange(width, dtype=np.float32) + 8) ** -0.6
    fields = world.standard_normal((FIELDS, width), np.float32)
    topics = 0.6 * fields[world.integers(FIELDS, size=TOPICS)] + 0.8 * world.standard_normal(
        (TOPICS, width), np.float32
    )
    offset = 0.4 * world.standard_normal(width, np.float32)
    shares = 1 / (np.arange(TOPICS) + 20)
    generator = np.random.default_rng(seed)
    for start in range(0, rows, BLOCK):
        count = min(BLOCK, rows - start)
        first, second = generator.choice(TOPICS, (2, count), p=shares / shares.sum())
        blend = generator.uniform(0, 0.8, (count, 1)).astype(np.float32)
        spread = generator.uniform(0.5, 1.2, (count, 1)).astype(np.float32)
        noise = generator.standard_normal((count, width), np.float32)
        vectors = ((offset + topics[first] + blend * topics[second] + spread * noise) * spectrum) @ basis
        yield vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sentences(rows: int, width: int, seed: int) -> np.ndarray:
    return np.concatenate(list(sentence_blocks(rows, width, seed)))
