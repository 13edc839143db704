"""A resident model of a zero-shot or fine-tuned run."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from featurestore.engine.rows.prepare import thread_pool
from featurestore.generative.answerer import Answerer
from featurestore.generative.answering import WINDOW, Answered
from featurestore.generative.chat import Chat
from featurestore.generative.task import PromptedModel
from featurestore.models.settings import ModelSettings
from featurestore.scores.targets import Outputs
from featurestore.serving.models.model import Cells, Outcomes, Placement, ResidentModel
from featurestore.serving.rows import Kind

SPLIT = "new"


class _Table:
    """The rows in hand, in the place of the dataset that a prompted model reads its cells from."""

    rows: dict[int, Cells]

    def cells(self, split: str, positions: Sequence[int], columns: Sequence[str]) -> list[Cells]:
        return [{column: self.rows[place][column] for column in columns} for place in positions]


def question_columns(details: Mapping[str, Any]) -> dict[str, Kind]:
    """The columns that a generative run's question shows."""
    images: dict[str, Kind] = dict.fromkeys(details["question"]["images"], "image")
    return images | dict.fromkeys(details["question"]["texts"], "text")


class GenerativeModel(ResidentModel):
    def __init__(
        self, name: str, version: str, facts: Mapping[str, Any], settings: ModelSettings, placement: Placement
    ) -> None:
        self._table = _Table()
        table = cast(Any, self._table)
        saved = PromptedModel.from_json(facts["details"], table, placement.device, placement.trust_remote_code)
        self._prompted = replace(saved, settings=settings)
        super().__init__(name, version, facts, question_columns(facts["details"]))
        self._chat = Chat(self._prompted, thread_pool(placement.cores))
        self._answerer = Answerer(self._chat)
        self._turn = threading.Lock()

    def outcomes(self, rows: Sequence[Any]) -> Outcomes:
        readable, skipped = self._read(rows)
        places = list(readable)
        field = "replies" if self._prompted.new_tokens else "log_probabilities"
        answers = {}
        with self._turn:
            self._table.rows = readable
            for start in range(0, len(places), WINDOW):
                asked = self._chat(SPLIT, places[start : start + WINDOW])
                replies = self._answerer([prompt for steps in asked.prompts.values() for prompt in steps])
                skipped |= asked.unreadable
                for place, steps in asked.prompts.items():
                    answers[place] = {field: [replies[prompt] for prompt in steps]}
        answers = {place: answers[place] for place in sorted(answers) if place not in skipped}
        labels, probabilities = Answered(self._prompted, SPLIT, answers, {}).decided()
        skipped |= {
            place: "the reply named no label" for place, label in zip(answers, labels, strict=True) if not label
        }
        return Outcomes(Outputs(labels[labels != ""], probabilities, self.classes), skipped, {})
