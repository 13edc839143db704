"""Mocheg (Yao et al.): one row per claim, with its evidence joined and its first image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from featurestore.datasets.readers.published.layout import COLUMNS, find_root, named_cells, paper_label
from featurestore.datasets.readers.source import ReadOptions, Row, Source
from featurestore.errors import InputError, warn
from featurestore.util.names import SPLIT_ORDER, usual_split

_LABELS = {"supported": "supported", "refuted": "refuted", "nei": "NEI"}
_PROOF = re.compile(r"(\d+)-proof-(\d+)-.*", re.DOTALL)
_PARAGRAPH_TAGS = re.compile(r"\s*(?:</?p(?:\s[^<>]*)?>\s*)+", re.IGNORECASE)


@dataclass
class _Claim:
    text: str
    label: str
    evidence: list[str] = field(default_factory=list)


def read(folder: Path, options: ReadOptions) -> Source:
    root = find_root(folder, "*/Corpus2.csv", "Mocheg")
    found = {usual_split(corpus.parent.name): corpus.parent for corpus in root.glob("*/Corpus2.csv")}
    if missing := [split for split in SPLIT_ORDER if split not in found]:
        warn(f"{root} has no Corpus2.csv for {' or '.join(missing)}.")
    images = {split: _first_images(found[split], options) for split in SPLIT_ORDER if split in found}
    rows = (row for split in images for row in _rows(found[split], split, images[split], options))
    if any(images.values()):
        return Source(root, COLUMNS, rows)
    warn(f"{root} has no images, so the dataset has text alone and keeps the claims that lack one.")
    return Source(root, COLUMNS[:-2], (row[:-2] for row in rows))


def _rows(folder: Path, split: str, images: dict[int, str], options: ReadOptions) -> Iterator[Row]:
    # Only these columns are read: Origin and ruling_outline give the verdict away.
    path = folder / "Corpus2.csv"
    columns = ("claim_id", "claim", "cleaned_truthfulness", "evidence")
    claims: dict[int, _Claim] = {}
    for claim_id, text, typed_label, evidence in named_cells(path, columns, options):
        label = paper_label(path, typed_label, _LABELS)
        claim = claims.setdefault(_claim_number(path, claim_id), _Claim(text, label))
        if claim.label != label:
            raise InputError(f"{path} labels claim {claim_id} both {claim.label!r} and {label!r}. Keep one label.")
        claim.evidence.append(_PARAGRAPH_TAGS.sub(" ", evidence).strip())
    for number, claim in claims.items():
        image = images.get(number, "")
        yield [str(number), split, claim.label, claim.text, " ".join(filter(None, claim.evidence)), image, image]


def _first_images(folder: Path, options: ReadOptions) -> dict[int, str]:
    """Each claim's first relevant image that is on disk. With no qrels file, every proof image is relevant."""
    on_disk = {path.name: proof for path in folder.glob("images/*") if (proof := _PROOF.fullmatch(path.name))}
    qrels = folder / "img_evidence_qrels.csv"
    if on_disk and qrels.exists():
        judged = named_cells(qrels, ("topic", "relevancy", "evidence_id"), options)
        relevant = [(_claim_number(qrels, topic), name.strip()) for topic, mark, name in judged if mark.strip() == "1"]
    else:
        relevant = [(int(proof[1]), name) for name, proof in on_disk.items()]
    last_first = sorted(
        ((int(on_disk[name][2]), name, claim) for claim, name in relevant if name in on_disk), reverse=True
    )
    return {claim: f"{folder.name}/images/{name}" for _, name, claim in last_first}


def _claim_number(path: Path, typed: str) -> int:
    if not (digits := re.fullmatch(r"\s*(\d{1,18})(\.0)?\s*", typed)):
        raise InputError(f"{path} has the claim id {typed[:80]!r}, which is not a whole number. Repair that row.")
    return int(digits[1])
