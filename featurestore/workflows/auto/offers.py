"""The blocks that a stack is offered: each feature, comparisons of pairs, features joined, and the texts' words."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from featurestore.probes.inputs.blocks import Block, Cells, OfColumn, SideBySide, Stored, pair_blocks
from featurestore.probes.inputs.texts import Length, Words
from featurestore.probes.inputs.transform import Layout, Transform
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.util.arrays.matrices import build
from featurestore.workflows.auto.pool import Pool
from featurestore.workflows.auto.sources import Source

FITTING_ROWS = 10_000  # that set a block's centres or words
MOST_PAIRED = 8  # sources of one space, beyond which their pairs would be too many
MOST_IMPORTED = 4  # imports of one width, up to which they are compared whatever their models are called
MOST_JOINED = 16_384  # numbers


@dataclass(frozen=True, eq=False)
class Offer:
    """A fitted block, whose features are numbered by their places in `sources`, and the same as a candidate."""

    block: Block
    sources: tuple[Source, ...]
    candidate: Candidate

    @property
    def term(self) -> str:
        """Its name, without which comparison of a pair it is."""
        return "~".join(str(each.name) for each in self.sources) if _is_pair(self.block) else self.block.name


def vector_offers(sources: Sequence[Source], rows: LabelledRows) -> list[Offer]:
    """Each source, and the comparisons of each two of one space. `rows` fit the blocks, without their labels."""
    numbers = rows.sample(FITTING_ROWS, 0).numbers
    offers = [_offer(Stored(str(source.name), 0), (source,), source.width) for source in sources]
    for pair in _pairs(sources):
        both = numbers[pair[0].present[numbers] & pair[1].present[numbers]]
        if len(both):
            vectors = [source.read(both) for source in pair]
            for block in pair_blocks(f"{pair[0].name}~{pair[1].name}", 0, 1):
                fitted = block.fit(vectors, {})
                offers.append(_offer(fitted, pair, fitted([each[:1] for each in vectors], {}).shape[1]))
    return offers


def joined_offers(sources: Sequence[Source]) -> list[Offer]:
    """The sources as one block, and again without those that some rows lack."""
    most = max(source.present.sum() for source in sources)
    complete = [source for source in sources if source.present.sum() == most]
    offers = []
    for joined in dict.fromkeys([tuple(complete), tuple(sources)]):
        if len(joined) > 1:
            block = SideBySide("+".join(str(source.name) for source in joined), list(range(len(joined))))
            offers.append(_offer(block, joined, sum(source.width for source in joined), favoured=True))
    return offers


def text_offers(pool: Pool) -> Iterator[Offer]:
    """The words and the length of each text column that is shown. Every row has them, since a blank has no words."""
    numbers = pool.labelled(pool.train).sample(FITTING_ROWS, 0).numbers
    for column in pool.columns:
        if column in pool.dataset.text_columns:
            cells = {column: pool.cells(column)}
            words = Words(f"words:{column}", column).fit([], {column: cells[column][numbers]})
            yield _text_offer(words, cells)
            yield _text_offer(Length(f"length:{column}", column), cells)


def joinable(sources: Sequence[Source], rows: np.ndarray) -> list[Source]:
    """The first source of each feature, so far as half of some rows have them all and they are not too wide."""
    firsts: dict[tuple[str, str], Source] = {}
    for source in sources:
        firsts.setdefault(source.name[:2], source)
    joined: list[Source] = []
    shared = np.ones(len(rows), bool)
    for source in sorted(firsts.values(), key=lambda each: -each.present[rows].sum()):
        narrowed = shared & source.present[rows]
        width = source.width + sum(each.width for each in joined)
        if not joined or (narrowed.mean() >= 0.5 and width <= MOST_JOINED):
            joined.append(source)
            shared = narrowed
    return [source for source in firsts.values() if source in joined]


def as_transform(offers: Sequence[Offer]) -> tuple[Transform, list[Source]]:
    """What makes some offers' blocks, side by side, and the sources whose joined vectors it takes."""
    sources = list(dict.fromkeys(source for offer in offers for source in offer.sources))
    blocks = tuple(_placed(offer.block, [sources.index(each) for each in offer.sources]) for offer in offers)
    layout = Layout(tuple(source.width for source in sources), blocks)
    return Transform(layout, tuple(offer.candidate.width for offer in offers), None), sources


def _placed(block: Block, places: list[int]) -> Block:
    """A block, with its features at other places."""
    if isinstance(block, Stored):
        return replace(block, feature=places[0])
    if isinstance(block, SideBySide):
        return replace(block, features=places)
    return replace(block, first=places[0], second=places[1]) if _is_pair(block) else block  # type: ignore[call-arg]


def _is_pair(block: Block) -> bool:
    return not isinstance(block, Stored | SideBySide | OfColumn)


def _offer(block: Block, sources: tuple[Source, ...], width: int, favoured: bool = False) -> Offer:
    def read(numbers: np.ndarray) -> np.ndarray:
        return build(len(numbers), width, lambda rows: block([each.read(numbers[rows]) for each in sources], {}))

    present = np.logical_and.reduce([source.present for source in sources])
    cost = sum(source.cost for source in sources)
    speculative = not all(source.is_usual for source in sources)
    candidate = Candidate(block.name, width, read, present, cost, favoured=favoured, speculative=speculative)
    return Offer(block, sources, candidate)


def _text_offer(block: OfColumn, cells: Cells) -> Offer:
    texts = cells[block.column]
    width = block([], {block.column: texts[:1]}).shape[1]

    def read(numbers: np.ndarray) -> np.ndarray:
        return build(len(numbers), width, lambda rows: block([], {block.column: texts[numbers[rows]]}))

    present = np.ones(len(texts), bool)
    return Offer(block, (), Candidate(block.name, width, read, present, counts=isinstance(block, Words)))


def _pairs(sources: Sequence[Source]) -> Iterator[tuple[Source, Source]]:
    """Sources of one space that show as many columns as each other, and none in common."""
    for members in _spaces(sources):
        for first, second in itertools.combinations(members, 2):
            alike = len(first.columns) == len(second.columns) or not (first.columns and second.columns)
            if alike and first.name.input != second.name.input and set(first.columns).isdisjoint(second.columns):
                yield first, second


def _spaces(sources: Sequence[Source]) -> list[list[Source]]:
    """The sources by space. Where many imports have one width, only those of one model are taken to share it."""
    counts = Counter(source.space for source in sources)
    spaces: defaultdict[Hashable, list[Source]] = defaultdict(list)
    for source in sources:
        spaces[source.space, source.name.model if counts[source.space] > MOST_IMPORTED else None].append(source)
    return [members for members in spaces.values() if len(members) <= MOST_PAIRED]
