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
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.adapters import TRAINING
from featurestore.models.presets import Preset
from featurestore.models.recipe import CHAT, MOST_TOKENS
from featurestore.models.settings import ModelOptions, ModelSettings, resolve_settings
from featurestore.store import Store
from featurestore.util.names import slug

log = logging.getLogger(__name__)

File = str | os.PathLike[str]
CODE_VERSION = 1  # raised when our own code changes what a model would answer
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
    """A generative model, with the question that it is asked about a dataset's rows."""

    dataset: Dataset
    settings: ModelSettings  # never saved as the model's own, so its embedding recipe stays as it is
    question: Question
    device: str | None = None
    trust_remote_code: bool = False
    new_tokens: int = 0  # the longest free reply; with 0 the question's choices are scored
    max_words: int | None = None
    # By image column: which of the table's rows name a file that is no longer there.
    missing_files: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def setup(self) -> str:
        """What tables of results call this model and its inputs."""
        return f"{self.settings.name} ({' + '.join(['text', *self.question.images])})"

    @property
    def columns(self) -> list[str]:
        return [*self.question.images, *self.question.texts]

    def key(self, splits: Sequence[str], *more: object) -> str:
        """A digest of the splits' rows, the tokens that they become, the model, and any `more` JSON."""
        missing = {column: np.flatnonzero(rows).tolist() for column, rows in self.missing_files.items() if rows.any()}
        asked = [self.settings.recipe.to_json(), asdict(self.question), self.max_words]
        return run_key(self.dataset, splits, [CODE_VERSION, asked, missing, more])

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
        """The chosen rows that have every cell, and why each other is skipped. By default, the labelled rows.

        Rows that share an image or a first text lie together.
        """
        usable = self.dataset.rows(split).labels != "" if chosen is None else chosen.copy()
        columns = self.columns
        skipped: dict[int, str] = {}
        digests = [self.dataset.cell_digests(column, split) for column in columns]
        for column, cells in zip(columns, digests, strict=True):
            missing = cells == b""
            if column in self.missing_files:
                missing |= self.missing_files[column][self.dataset.table_positions(split)]
            skipped |= dict.fromkeys(np.flatnonzero(usable & missing).tolist(), f"{column} is missing")
            usable &= ~missing
        order = np.lexsort(digests[::-1])
        return order[usable[order]], skipped

    def cells(self, split: str, positions: Sequence[int]) -> list[dict[str, Any]]:
        """The cells that the question shows of some rows, with texts truncated to `max_words`."""
        rows: list[Any] = self.dataset.cells(split, positions, self.columns)
        if self.max_words:
            first_words = re.compile(rf"(\s*+\S++){{{self.max_words:d}}}")
            for row in rows:
                for name in self.question.texts:
                    if found := first_words.match(row[name]):
                        row[name] = found[0]
        return rows

    def exceeds_max_words(self, split: str, positions: Sequence[int]) -> list[bool]:
        """Whether `max_words` shortens each row."""
        if not self.max_words:
            return [False] * len(positions)
        rows = self.dataset.cells(split, positions, self.question.texts)
        limit = self.max_words
        return [any(len(str(text).split(maxsplit=limit)) > limit for text in row.values()) for row in rows]

    def count_skipped(
        self, split: str, skipped: Mapping[int, str], truncated: Sequence[bool]
    ) -> tuple[dict[str, int], list[str]]:
        """How many rows of each label were skipped, and notes on those and on truncation.

        `truncated` has an entry for each row that was kept. It is an error if there is none.
        """
        reason = Counter(skipped.values()).most_common(1)[0][0].rstrip(".") if skipped else "none has a label"
        if not truncated:
            raise InputError(f"No {split} row can be put to {self.settings.name}: {reason}. Repair the table.")
        counts = dict(Counter(sorted(self.dataset.rows(split).labels[list(skipped)].tolist())))
        notes = []
        if skipped:
            listed = ", ".join(f"{label} {count:,}" for label, count in counts.items())
            notes.append(f"Skipped {len(skipped):,} {split} rows ({listed}). The commonest reason: {reason}.")
        if any(truncated):
            notes.append(f"Text was truncated to fit the model in {sum(truncated):,} {split} rows.")
        return counts, notes


def make_task(
    store: Store, model: File, asked: Asking, usual_image: str, new_tokens: int, two_step: bool = False
) -> PromptedModel:
    """Resolve the model, and build its question. `usual_image` is the column that is shown by default."""
    prompt = read_prompt(asked.get("prompt"))
    dataset = store.dataset(asked.get("dataset"))
    settings = _settings(store, dataset.name, model, asked)
    images = _image_columns(dataset, settings, asked.get("images"), usual_image)
    wordings = asked.get("wordings") or {}
    trained_on = Checkpoint(settings.adapter).json(TRAINING).get("question") if settings.adapter else None
    if trained_on and not (prompt or two_step) and trained_on["classes"] == list(dataset.classes):
        log.info("Asking %s the question that it was trained on.", settings.name)
        [prompt] = trained_on["templates"]
        wordings = trained_on["wordings"] | dict(wordings)
    question = ask(dataset, prompt, wordings, images, two_step)
    fresh, missing_files = dataset.with_changed_images(inputs=images)
    if fresh is not dataset:
        dataset = store.save_dataset(fresh, after=dataset.version)
    device = asked.get("device")
    trusted = asked.get("trust_remote_code", False)
    return PromptedModel(dataset, settings, question, device, trusted, new_tokens, missing_files=missing_files)


def _image_columns(dataset: Dataset, settings: ModelSettings, given: Sequence[str] | None, usual: str) -> list[str]:
    """The columns whose images the model is shown: those given, or else the usual one, or else the first."""
    takes_images = "joint" in settings.traits.towers
    if given is None:
        if not takes_images:
            return []
        return [usual] if usual in dataset.image_columns else list(dataset.image_columns[:1])
    images = list(dict.fromkeys(map(slug, [given] if isinstance(given, str) else given)))
    if images and not takes_images:
        raise InputError(f"{settings.name} takes no images. Leave out --image.")
    if unknown := [column for column in images if column not in dataset.image_columns]:
        raise InputError(
            f"The dataset has no image column {unknown[0]!r}. {suggest(unknown[0], dataset.image_columns)}"
        )
    return images


def _settings(store: Store, dataset: str, model: File, asked: Any) -> ModelSettings:
    """The weights and precision that the store knows the model by, with its chat format and its own length limit."""
    files = ModelOptions(
        **{name: asked[name] for name in ("weights", "revision", "trust_remote_code") if name in asked}
    )
    known = model_settings(store, dataset, str(model), files, asked.get("name"), asked.get("device"))
    if not known.traits.generative:
        raise InputError(f"{known.name} is an encoder, and can't answer a question. Choose a generative model.")
    limit = min(known.traits.token_limit, MOST_TOKENS) if asked.get("max_tokens") is None else asked["max_tokens"]
    chat = ModelOptions(precision=asked.get("precision"), prompt=CHAT, max_tokens=limit, long="cut")
    return resolve_settings(known.name, Preset(known.origin, known.source), known, chat, asked.get("device"))
