"""Blocks that need no model: a text column's words, and its length."""

import math
import re
import unicodedata
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from featurestore.probes.inputs.blocks import Cells, OfColumn, Vectors

MOST_TERMS = 2048
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\S")
_SENTENCE_END = re.compile(r"[.!?。！？]+")


@dataclass(frozen=True, eq=False)
class Words(OfColumn):
    """TF-IDF of the commonest words and pairs of words. They are known by their hashes, so a run holds no text."""

    kind = "words"
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))  # ascending
    idf: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    def fit(self, vectors: Vectors, cells: Cells) -> Self:
        texts = cells[self.column].tolist()
        # A text counts once however many rows show it, or its rare words would pass for common ones.
        distinct = dict.fromkeys(texts)
        frequencies = Counter(term for text in distinct for term in _term_counts(text))
        common = sorted(term for term, count in frequencies.most_common(MOST_TERMS) if count > 1)
        idf = [1 + math.log((1 + len(distinct)) / (1 + frequencies[term])) for term in common]
        return replace(self, hashes=np.array(common, np.uint32), idf=np.array(idf, np.float32))

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        numbers = np.zeros((len(cells[self.column]), len(self.hashes)), np.float32)
        if not len(self.hashes):
            return numbers
        for row, text in enumerate(cells[self.column].tolist()):
            counts = _term_counts(text)
            terms = np.fromiter(counts, np.uint32, len(counts))
            places = np.searchsorted(self.hashes, terms) % len(self.hashes)
            known = self.hashes[places] == terms
            weights = (1 + np.log(list(counts.values())))[known] * self.idf[places[known]]
            numbers[row, places[known]] = weights / np.linalg.norm(weights)
        return numbers


class Length(OfColumn):
    """Whether a text is blank, and the logarithms of its counts of words, characters and sentences."""

    kind = "length"

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        texts = [cell.strip() for cell in cells[self.column].tolist()]
        counts = [(not text, len(_WORD.findall(text)), len(text), len(_SENTENCE_END.findall(text))) for text in texts]
        return np.log1p(np.array(counts, np.float32).reshape(-1, 4))


def _term_counts(text: str) -> Counter[int]:
    """How often each word, sign and neighbouring pair of those stands in a text, by hash."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    terms = [*words, *map(" ".join, pairwise(words))]
    return Counter(zlib.crc32(term.encode(errors="replace")) for term in terms)
