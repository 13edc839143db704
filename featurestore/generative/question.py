"""What a model is asked about each row, and how its answers become a label."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from featurestore.datasets import Dataset
from featurestore.errors import InputError, reason_of, suggest, warn
from featurestore.generative.wordings import UNKNOWN, VERDICTS, listed, named_in, spelling_in, wordings_for
from featurestore.util.names import slug

FIELD = re.compile(r"\{(\w[\w .-]*)\}")
LABELS = "labels"
INSTRUCTION = "Assess the factuality of the following claim{}. Only answer {{labels}}."
YES_NO = ("yes", "no")
TWO_STEPS = (
    'Is the evidence sufficient to support or refute the claim? Only answer "yes" or "no".',
    'Does the evidence support the claim? Only answer "yes" or "no".',
)


@dataclass(frozen=True)
class Question:
    """The prompt templates, the wording of each label, and the columns that a model is shown."""

    templates: list[str]  # one, or two for the yes/no steps
    classes: list[str]
    wordings: dict[str, str]  # by label
    texts: list[str]  # the columns that it shows
    images: list[str]

    @property
    def two_step(self) -> bool:
        return len(self.templates) > 1

    @property
    def digest(self) -> str:
        """A short name that tells two questions apart in a table."""
        return xxh3_64_hexdigest(json.dumps([self.templates, self.wordings], sort_keys=True).encode())[:6]

    @property
    def offered(self) -> list[str]:
        """The labels in the order that the prompt lists them: verdicts as the paper has them, then the rest."""
        places = {verdict: place for place, verdict in enumerate(VERDICTS)}
        return sorted(self.classes, key=lambda label: places.get(self.wordings[label], len(places)))

    @property
    def choices(self) -> Sequence[str]:
        """The answers that the model chooses among."""
        return YES_NO if self.two_step else [self.wordings[label] for label in self.offered]

    def text(self, step: int, cells: Mapping[str, str]) -> str:
        """One step's prompt for a row. It is filled in one pass, so that braces in a cell stay text."""
        fields = {LABELS: listed(self.choices), **cells}
        return FIELD.sub(lambda found: fields[slug(found[1])], self.templates[step])

    def by_likelihood(self, scores: Sequence[Sequence[float]]) -> tuple[str, dict[str, float]]:
        """From each step's log-probability of each choice: the label, and every label's probability."""
        from scipy.special import softmax

        first, *rest = softmax(scores, axis=1)
        probabilities = [*(first[0] * rest[0]), first[1]] if self.two_step else first
        return self._label(np.argmax(scores, axis=1).tolist()), dict(zip(self.offered, probabilities, strict=True))

    def by_reply(self, replies: Sequence[str]) -> str:
        """The label that the replies name, or "" for none."""
        return self._label([named_in(reply, self.choices) for reply in replies])

    def _label(self, chosen: Sequence[Any]) -> str:
        """The label that each step's choice amounts to, or "" where a step that matters has none."""
        place = chosen[0]
        if self.two_step and place is not None:
            sufficient = YES_NO[place] == "yes"
            place = chosen[1] if sufficient else VERDICTS.index(UNKNOWN)
        return "" if place is None else self.offered[place]


def read_prompt(file: str | os.PathLike[str] | None) -> str | None:
    """The template in a file, or None for no file."""
    try:
        return None if file is None else Path(file).read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't read the prompt file: {reason_of(error)}. Give --prompt a text file in UTF-8."
        ) from error


def ask(
    dataset: Dataset, prompt: str | None, given: Mapping[str, str], images: Sequence[str], two_step: bool = False
) -> Question:
    """Build the question for a dataset, from the user's template or the built-in one, and check its fields."""
    if dataset.task != "classes":
        labels = "numbers" if dataset.task == "regression" else "sets of labels"
        raise InputError(
            f"zero-shot and finetune choose one class for a row, and the labels of {dataset.name!r} are {labels}. "
            "Use ridge or probe, or add the dataset again with a column of classes as --label COLUMN."
        )
    wordings = wordings_for(dataset.classes, given, prompt)
    if two_step and set(wordings.values()) != set(VERDICTS):
        raise InputError(f"--two-step needs three labels that mean {listed(VERDICTS)}. Map them with --wording.")
    templates = _built_in(dataset, two_step) if prompt is None else [prompt]
    fields = list(dict.fromkeys(map(slug, FIELD.findall(templates[0]))))
    texts = [field for field in fields if field != LABELS]
    for name in texts:
        if name not in dataset.text_columns:
            hint = "Name an image with --image." if name in dataset.image_columns else ""
            raise InputError(
                f"The prompt's {{{name}}} is no text column. {hint or suggest(name, dataset.text_columns)}"
            )
    if not (texts or images):
        raise InputError("The prompt shows nothing of a row. Put a text column in it, in braces.")
    unsaid = [wording for wording in wordings.values() if not spelling_in(prompt or "", wording)]
    if prompt and LABELS not in fields and unsaid:
        warn(f"The prompt never offers the answer {unsaid[0]!r}. Put {{labels}} in it, or use --wording.")
    return Question(templates, list(dataset.classes), wordings, texts, list(images))


def _built_in(dataset: Dataset, two_step: bool) -> list[str]:
    if "claim" not in dataset.text_columns:
        raise InputError("The built-in prompt needs a column named claim. Write your own, and give --prompt FILE.")
    has_evidence = "evidence" in dataset.text_columns
    row = "Claim: {claim}\nEvidence: {evidence}" if has_evidence else "Claim: {claim}"
    if two_step:  # the row comes first, so that both steps share it as a prefix
        return [f"{row}\n{step}" for step in TWO_STEPS]
    return [INSTRUCTION.format(" by considering evidence" if has_evidence else "") + f"\n{row}"]
