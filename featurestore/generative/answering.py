"""Put a question to the rows of a split, keeping finished rows so that a killed run resumes."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from featurestore.errors import StorageError
from featurestore.evaluation.leaks import Side, copies, overlap
from featurestore.evaluation.runs.arrays import ValAnswers
from featurestore.evaluation.runs.run import Kind, Run
from featurestore.evaluation.runs.saving import save_predictions
from featurestore.generative.task import PromptedModel
from featurestore.scores.targets import CLASSES
from featurestore.store import Store
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects
from featurestore.util.host import usable_cores
from featurestore.util.progress import progress_bar

WINDOW = 128  # rows that are prepared, batched and saved together
REPLIES = "replies.json"

# As it is stored: `unreadable`; or `cut` (whether it was truncated), and by step `replies` or `log_probabilities`.
Row = dict[str, Any]


@dataclass(frozen=True)
class Answered:
    """A model's answers to the rows of one split."""

    prompted: PromptedModel
    split: str
    rows: dict[int, Row]  # by position, in table order
    lacking: dict[int, str]  # why each other row was skipped

    def decided(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's label, and its probabilities by the question's classes where choices were scored."""
        question = self.prompted.question
        if self.prompted.new_tokens:
            return as_objects([question.by_reply(row["replies"]) for row in self.rows.values()]), None
        pairs = [question.by_likelihood(row["log_probabilities"]) for row in self.rows.values()]
        probabilities = np.array([[by_label[label] for label in question.classes] for _, by_label in pairs])
        return as_objects([label for label, _ in pairs]), probabilities.reshape(-1, len(question.classes))

    def as_val(self) -> ValAnswers:
        """These answers as the val answers of a run."""
        rows = self.prompted.dataset.rows(self.split)
        labels = rows.labels[list(self.rows)]
        predicted, probabilities = self.decided()
        truth = positions_of(labels, as_objects(self.prompted.question.classes))
        losses = np.full(len(labels), np.inf) if probabilities is None else CLASSES.losses(truth, probabilities)
        return ValAnswers(rows.ids[list(self.rows)], labels, predicted, losses, probabilities)

    def save(self, store: Store, kind: Kind, trained_on: Side | None = None, **facts: Any) -> Run:
        """Save these answers as a run. `facts` are further fields of the run."""
        prompted = self.prompted
        (predicted, probabilities) = self.decided()
        truncated = [row["cut"] for row in self.rows.values()]
        counts, notes = prompted.count_skipped(self.split, self.lacking, truncated)
        ids = prompted.dataset.rows(self.split).ids[list(self.rows)].tolist()
        replies = [{"id": name, **row} for name, row in zip(ids, self.rows.values(), strict=True)]
        skipped = facts.pop("left_out", {}) | {self.split: counts}
        if trained_on:
            scored = (self.split, np.array(list(self.rows)))
            facts["copied"] = copies(prompted.dataset, prompted.columns, trained_on, scored)
            facts["overlap"] = overlap(prompted.dataset, prompted.columns, [(trained_on, scored)])
        return save_predictions(
            store,
            prompted.dataset,
            kind=kind,
            split=self.split,
            ids=ids,
            predicted=predicted,
            probabilities=probabilities,
            n_cut=sum(truncated),
            classes=prompted.question.classes,
            files={REPLIES: json.dumps(replies).encode()},
            setup=prompted.setup,
            precision=prompted.settings.recipe.precision,
            left_out={split: counts for split, counts in skipped.items() if counts},
            settings=facts.pop("settings", {}) | {"question": prompted.question.digest},
            details=prompted.to_json() | facts.pop("details", {}),
            notes=[*facts.pop("notes", []), *notes],
            **facts,
        )


def answers_key(prompted: PromptedModel, split: str) -> str:
    """The key under which a split's answers are reused."""
    return prompted.key([split], prompted.setup, prompted.new_tokens)


@contextmanager
def answered(store: Store, prompted: PromptedModel, split: str, chosen: np.ndarray | None = None) -> Iterator[Answered]:
    """Answer the `chosen` rows, by default the labelled ones, resuming from a draft in the store.

    The draft is discarded once the block has ended without an error.
    """
    positions, skipped = prompted.rows(split, chosen)
    draft = store.runs.draft(answers_key(prompted, split) + xxh3_64_hexdigest(positions.tobytes()))
    windows = {f"{at}.json": positions[at : at + WINDOW].tolist() for at in range(0, len(positions), WINDOW)}
    done = {}
    for name in windows:
        if data := draft.get(name):
            done[name] = json.loads(data)
    pending = {name: window for name, window in windows.items() if name not in done}
    for name, rows in _computed(prompted, split, pending):
        done[name] = rows
        with suppress(StorageError):  # a read-only store still gets its scores
            draft.put(name, json.dumps(rows).encode())
    by_position = {at: row for name, window in windows.items() for at, row in zip(window, done[name], strict=True)}
    found = {}
    for at, row in sorted(by_position.items()):
        if "unreadable" in row:
            skipped[at] = row["unreadable"]
        else:
            found[at] = row
    yield Answered(prompted, split, found, skipped)
    with suppress(StorageError):
        draft.discard()


def _computed(prompted: PromptedModel, split: str, windows: dict[str, list[int]]) -> Iterator[tuple[str, list[Row]]]:
    """Each window's name and answers. The model is loaded only if there is a window."""
    if not windows:
        return
    from featurestore.engine.rows.prepare import ahead, threads
    from featurestore.generative.answerer import Answerer
    from featurestore.generative.chat import Chat

    gc.collect()  # an earlier model must leave the device first
    field = "replies" if prompted.new_tokens else "log_probabilities"
    total = sum(map(len, windows.values()))
    with threads(1) as preparing, threads(usable_cores()) as decoding, progress_bar(prompted.setup, total) as bar:
        chat = Chat(prompted, decoding)
        answerer = Answerer(chat)
        prepared = ahead(preparing, lambda window: chat(split, window), windows.values(), depth=1)
        for (name, window), asked in zip(windows.items(), prepared, strict=True):
            answers = answerer([prompt for steps in asked.prompts.values() for prompt in steps])
            rows: dict[int, Row] = {at: {"unreadable": why} for at, why in asked.unreadable.items()}
            for at, truncated in asked.truncated.items():
                rows[at] = {field: [answers[prompt] for prompt in asked.prompts[at]], "cut": truncated}
            yield name, [rows[at] for at in window]
            bar.update(len(window))
