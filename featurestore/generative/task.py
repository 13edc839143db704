"""A model and a question about a dataset: what both baselines start from."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.naming import model_settings
from featurestore.errors import InputError, suggest
from featurestore.evaluation.runs.saving import run_key
from featurestore.generative.question import Question, ask, read_prompt
from featurestore.models.adapters import TRAINING
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.presets import Preset
from featurestore.models.recipe import CHAT, MOST_TOKENS
from featurestore.models.settings import ModelOptions, ModelSettings, resolve_settings
from featurestore.store import Store
from featurestore.util.names import slug

log = logging.getLogger(__name__)

File = str | os.PathLike[str]
REVISION = 1  # raised when our own code changes what a model would answer
NEW_TOKENS = 20


class Asking(TypedDict, total=False):
    """The keywords that both baselines take."""

    dataset: str | None
    prompt: File | None  # a template file
    wordings: Mapping[str, str] | None
    images: Sequence[str] | None  # the columns to show; () for none
    name: str | None
    weights: File | None
    revision: str | None
    precision: str | None
    max_tokens: int | None
    device: str | None
    trust_remote_code: bool


@dataclass(frozen=True)
class PromptedModel:
    dataset: Dataset
    settings: ModelSettings  # never saved as the model's own, so its embedding recipe stays as it is
    question: Question
    device: str | None = None
    trust_remote_code: bool = False
    new_tokens: int = 0  # the longest free reply; with 0 the question's choices are scored
    max_words: int | None = None
    away: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column: the table's rows whose file has vanished

    @property
    def setup(self) -> str:
        return f"{self.settings.name} ({' + '.join(['text', *self.question.images])})"

    @property
    def columns(self) -> list[str]:
        return [*self.question.images, *self.question.texts]

    def key(self, splits: Sequence[str], *more: object) -> str:
        """A digest of the splits' rows, the tokens that they become, the model, and any `more` JSON."""
        away = {column: np.flatnonzero(rows).tolist() for column, rows in self.away.items() if rows.any()}
        asked = [self.settings.recipe.to_json(), asdict(self.question), self.max_words]
        return run_key(self.dataset, splits, [REVISION, asked, away, more])

    def to_json(self) -> dict[str, Any]:
        limits = {"new_tokens": self.new_tokens, "max_words": self.max_words}
        return {"question": asdict(self.question), "model": self.settings.to_json(), **limits}

    @classmethod
    def from_json(
        cls, saved: dict[str, Any], dataset: Dataset, device: str | None, trust_remote_code: bool
    ) -> "PromptedModel":
        settings = ModelSettings.from_json(saved["model"])
        question = Question(**saved["question"])
        return cls(dataset, settings, question, device, trust_remote_code, saved["new_tokens"], saved["max_words"])

    def rows(self, split: str, chosen: np.ndarray | None = None) -> tuple[np.ndarray, dict[int, str]]:
        """The chosen rows that have every cell, and what the others lack. By default the labelled rows are chosen.

        Rows that share an image or a first text lie together.
        """
        usable = self.dataset.rows(split).labels != "" if chosen is None else chosen.copy()
        columns = self.columns
        lacking = dict[int, str]()
        digests = [self.dataset.cell_digests(column, split) for column in columns]
        for column, cells in zip(columns, digests, strict=True):
            missing = cells == b""
            if column in self.away:
                missing |= self.away[column][self.dataset.table_positions(split)]
            lacking |= dict.fromkeys(np.flatnonzero(usable & missing).tolist(), f"{column} is missing")
            usable &= ~missing
        order = np.lexsort(digests[::-1])
        return order[usable[order]], lacking

    def cells(self, split: str, positions: Sequence[int]) -> list[dict[str, Any]]:
        rows: list[Any] = self.dataset.cells(split, positions, self.columns)
        if self.max_words:
            first_words = re.compile(rf"(\s*+\S++){{{self.max_words:d}}}")
            for row in rows:
                row |= {name: found[0] for name in self.question.texts if (found := first_words.match(row[name]))}
        return rows

    def cropped(self, split: str, positions: Sequence[int]) -> list[bool]:
        """Whether `max_words` shortens each row."""
        if not self.max_words:
            return [False] * len(positions)
        rows = self.dataset.cells(split, positions, self.question.texts)
        limit = self.max_words
        return [any(len(str(text).split(maxsplit=limit)) > limit for text in row.values()) for row in rows]

    def losses(self, split: str, lacking: Mapping[int, str], cut: Sequence[bool]) -> tuple[dict[str, int], list[str]]:
        """How many rows each label lost, and notes that say so. `cut` has an entry for each row that is left."""
        reason = Counter(lacking.values()).most_common(1)[0][0].rstrip(".") if lacking else "none has a label"
        if not cut:
            raise InputError(f"No {split} row can be put to {self.settings.name}: {reason}. Mend the table.")
        counts = dict(Counter(sorted(self.dataset.rows(split).labels[list(lacking)].tolist())))
        listed = ", ".join(f"{label} {count:,}" for label, count in counts.items())
        notes = [f"Left out {len(lacking):,} {split} rows ({listed}). The commonest reason: {reason}."] * bool(lacking)
        return counts, notes + [f"Text was cut to fit the model in {sum(cut):,} {split} rows."] * any(cut)


def make_task(
    store: Store, model: File, asked: Asking, usual_image: str, new_tokens: int, two_step: bool = False
) -> PromptedModel:
    if unknown := [name for name in asked if name not in Asking.__annotations__]:
        raise InputError(f"Unknown option {unknown[0]!r}. {suggest(unknown[0], Asking.__annotations__)}")
    prompt = read_prompt(asked.get("prompt"))
    images = asked.get("images")
    table = store.dataset(asked.get("dataset"))
    settings = _settings(store, table.name, model, asked)
    sees = "joint" in settings.traits.towers
    if images is None:
        images = ([usual_image] if usual_image in table.image_columns else table.image_columns[:1]) if sees else []
    images = list(dict.fromkeys(map(slug, [images] if isinstance(images, str) else images)))
    if images and not sees:
        raise InputError(f"{settings.name} takes no images. Leave out --image.")
    if unknown := [column for column in images if column not in table.image_columns]:
        raise InputError(f"The dataset has no image column {unknown[0]!r}. {suggest(unknown[0], table.image_columns)}")
    wordings = asked.get("wordings") or {}
    trained_on = Checkpoint(settings.adapter).json(TRAINING).get("question") if settings.adapter else None
    if trained_on and not (prompt or two_step) and trained_on["classes"] == list(table.classes):
        log.info("Asking %s the question that it was trained on.", settings.name)
        [prompt] = trained_on["templates"]
        wordings = trained_on["wordings"] | dict(wordings)
    question = ask(table, prompt, wordings, images, two_step)
    fresh, away = table.with_changed_images(inputs=images)
    if fresh is not table:
        table = store.save_dataset(fresh, after=table.version)
    device = asked.get("device")
    trusted = asked.get("trust_remote_code", False)
    return PromptedModel(table, settings, question, device, trusted, new_tokens, away=away)


def _settings(store: Store, dataset: str, model: File, asked: Any) -> ModelSettings:
    """The weights and precision that the store knows the model by, with its chat format and its own length limit."""
    files = ModelOptions(
        **{name: asked[name] for name in ("weights", "revision", "trust_remote_code") if name in asked}
    )
    known = model_settings(store, dataset, str(model), files, asked.get("name"), asked.get("device"))
    if not known.traits.generative:
        raise InputError(f"{known.name} is an encoder, and can't answer a question. Choose a generative model.")
    limit = min(known.traits.token_limit, MOST_TOKENS) if asked.get("max_tokens") is None else asked["max_tokens"]
    chat = ModelOptions(precision=asked.get("precision"), prompt=CHAT, max_tokens=limit)
    return resolve_settings(known.name, Preset(known.origin, known.source), known, chat, asked.get("device"))
