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
from featurestore.evaluation.runs.run import Run, ValAnswers
from featurestore.evaluation.runs.saving import save_predictions
from featurestore.generative.task import PromptedModel
from featurestore.scores.metrics import log_losses, strings
from featurestore.store import Store
from featurestore.util.host import usable_cores
from featurestore.util.joins import positions_of
from featurestore.util.progress import progress_bar

WINDOW = 128  # rows that are prepared, batched and saved together
REPLIES = "replies.json"

Row = dict[str, Any]  # `unreadable`; or `cut`, and for each step `replies` or `log_probabilities`


@dataclass(frozen=True)
class Answered:
    task: PromptedModel
    split: str
    rows: dict[int, Row]  # by position, in table order
    lacking: dict[int, str]  # why each other row wasn't asked

    def decided(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's label, and its probabilities by the question's classes where choices were scored."""
        question = self.task.question
        if self.task.new_tokens:
            return strings([question.by_reply(row["replies"]) for row in self.rows.values()]), None
        pairs = [question.by_likelihood(row["log_probabilities"]) for row in self.rows.values()]
        shares = np.array([[by_label[label] for label in question.classes] for _, by_label in pairs])
        return strings([label for label, _ in pairs]), shares.reshape(-1, len(question.classes))

    def as_val(self) -> ValAnswers:
        rows = self.task.dataset.rows(self.split)
        labels = rows.labels[list(self.rows)]
        predicted, shares = self.decided()
        truth = positions_of(labels, strings(self.task.question.classes))
        losses = np.full(len(labels), np.inf) if shares is None else log_losses(truth, shares)
        return ValAnswers(rows.ids[list(self.rows)], labels, predicted, losses)

    def save(self, store: Store, trained_on: Side | None = None, **facts: Any) -> Run:
        task = self.task
        (predicted, probabilities) = self.decided()
        counts, notes = task.losses(self.split, self.lacking, [row["cut"] for row in self.rows.values()])
        ids = task.dataset.rows(self.split).ids[list(self.rows)].tolist()
        replies = [{"id": name, **row} for name, row in zip(ids, self.rows.values(), strict=True)]
        left_out = facts.pop("left_out", {}) | {self.split: counts}
        if trained_on:
            scored = (self.split, np.array(list(self.rows)))
            facts["copied"] = copies(task.dataset, task.columns, trained_on, scored)
            facts["overlap"] = overlap(task.dataset, task.columns, [(trained_on, scored)])
        return save_predictions(
            store,
            task.dataset,
            split=self.split,
            ids=ids,
            predicted=predicted,
            probabilities=probabilities,
            n_cut=sum(row["cut"] for row in self.rows.values()),
            classes=task.question.classes,
            files={REPLIES: json.dumps(replies).encode()},
            setup=task.setup,
            precision=task.settings.recipe.precision,
            left_out={split: counts for split, counts in left_out.items() if counts},
            settings=facts.pop("settings", {}) | {"question": task.question.digest},
            details=task.to_json() | facts.pop("details", {}),
            notes=[*facts.pop("notes", []), *notes],
            **facts,
        )


def answers_key(task: PromptedModel, split: str) -> str:
    return task.key([split], task.setup, task.new_tokens)


@contextmanager
def answered(store: Store, task: PromptedModel, split: str, chosen: np.ndarray | None = None) -> Iterator[Answered]:
    """Answers for the `chosen` rows, by default the labelled ones. Their draft goes once the block has ended well."""
    positions, lacking = task.rows(split, chosen)
    draft = store.runs.draft(answers_key(task, split) + xxh3_64_hexdigest(positions.tobytes()))
    windows = {f"{at}.json": positions[at : at + WINDOW].tolist() for at in range(0, len(positions), WINDOW)}
    done = {name: json.loads(data) for name in windows if (data := draft.get(name))}
    pending = {name: window for name, window in windows.items() if name not in done}
    for name, rows in _computed(task, split, pending) if pending else ():
        done[name] = rows
        with suppress(StorageError):  # a read-only store still gets its scores
            draft.put(name, json.dumps(rows).encode())
    found = dict(sorted(pair for name, window in windows.items() for pair in zip(window, done[name], strict=True)))
    lacking |= {at: found.pop(at)["unreadable"] for at in list(found) if "unreadable" in found[at]}
    yield Answered(task, split, found, lacking)
    with suppress(StorageError):
        draft.discard()


def _computed(task: PromptedModel, split: str, windows: dict[str, list[int]]) -> Iterator[tuple[str, list[Row]]]:
    from featurestore.engine.prepare import ahead, threads
    from featurestore.generative.answerer import Answerer
    from featurestore.generative.chat import Chat

    gc.collect()  # an earlier model must leave the device first
    kind = "replies" if task.new_tokens else "log_probabilities"
    total = sum(map(len, windows.values()))
    with threads(1) as preparing, threads(usable_cores()) as decoding, progress_bar(task.setup, total) as bar:
        chat = Chat(task, decoding)
        answerer = Answerer(chat)
        prepared = ahead(preparing, lambda window: chat(split, window), windows.values(), depth=1)
        for (name, window), asked in zip(windows.items(), prepared, strict=True):
            answers = answerer([prompt for steps in asked.prompts.values() for prompt in steps])
            rows: dict[int, Row] = {at: {"unreadable": why} for at, why in asked.unreadable.items()}
            cropped = task.cropped(split, list(asked.prompts))
            for (at, steps), shortened in zip(asked.prompts.items(), cropped, strict=True):
                cut = shortened or any(prompt.truncated for prompt in steps)
                rows[at] = {kind: [answers[prompt] for prompt in steps], "cut": cut}
            yield name, [rows[at] for at in window]
            bar.update(len(window))
