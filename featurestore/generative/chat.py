"""Rows as one user turn of a model's chat format, and answers as the tokens that would follow it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featurestore.engine.plan import Window
from featurestore.engine.prepare import Preparer
from featurestore.errors import InputError
from featurestore.generative.task import PromptedModel
from featurestore.models.base import Prompt
from featurestore.models.prompts.rendering import NoChatFormatError

WITHOUT_CHAT = "{text}\nAnswer:"
MOST_LETTERS_A_TOKEN = 32  # bounds the search for where to cut


class Asked(NamedTuple):
    prompts: dict[int, list[Prompt]]  # by position: one for each step of the question
    unreadable: dict[int, str]


class Chat:
    def __init__(self, task: PromptedModel, threads: Executor) -> None:
        self.task = task
        self.model = _opened(task)
        self.answers = answer_tokens(self.model, task.question.choices)
        if not task.new_tokens:
            _check_rivals(task.question.choices, self.answers)
        room = max(task.new_tokens, *map(len, self.answers))
        self.limit = min(task.settings.recipe.max_tokens, task.settings.traits.token_limit - room)
        self._preparer = Preparer(self.model, threads)

    def __call__(self, split: str, positions: Sequence[int]) -> Asked:
        question = self.task.question
        rows = self.task.cells(split, positions)
        turns = [(at, step) for at in range(len(rows)) for step in range(len(question.templates))]
        shown = [(*self._images(rows[at]), self._text(step, rows[at])) for at, step in turns]
        prepared = self._preparer(Window(np.empty(0), shown, []))
        prompts = dict[int, list[Prompt]]()
        for prompt, place in prepared.prompts.items():
            at, step = turns[place]
            prompts.setdefault(positions[at], []).append(prompt if self._fits(prompt) else self._cut(step, rows[at]))
        return Asked(prompts, {positions[turns[place][0]]: why for place, why in prepared.unreadable.items()})

    def _images(self, row: Mapping[str, Any]) -> list[Any]:
        return list(dict.fromkeys(row[column] for column in self.task.question.images))

    def _text(self, step: int, row: Mapping[str, Any], letters: int | None = None) -> str:
        return self.task.question.text(step, {column: row[column][:letters] for column in self.task.question.texts})

    def _fits(self, prompt: Prompt) -> bool:
        return not prompt.truncated and len(prompt.ids) <= self.limit

    def _cut(self, step: int, row: Mapping[str, Any]) -> Prompt:
        """The longest cells lose their ends, so the instruction and all that follows a cell stay."""
        pictures: list[Any] = [self._preparer.pictures[image].result() for image in self._images(row)]

        def within(letters: int) -> Prompt:
            return self.model.prompts([[*pictures, self._text(step, row, letters)]])[0]

        longest = max((len(row[column]) for column in self.task.question.texts), default=0)
        sizes = range(min(longest, MOST_LETTERS_A_TOKEN * self.limit))
        letters = bisect_left(sizes, True, key=lambda size: not self._fits(within(size))) - 1
        if letters < 1:
            raise InputError(
                f"The prompt and its images fill all {self.limit:,} tokens, and leave no room for the row. "
                "Shorten the prompt, or raise --max-tokens."
            )
        return replace(within(letters), truncated=True)


def answer_tokens(model: Any, wordings: Sequence[str]) -> list[np.ndarray]:
    """Each wording as it is tokenized at the end of a prompt. Every prompt ends alike, so one stands for all."""
    tokenizer = model.tokenizer
    prompt = tokenizer.decode(model.prompts([["a"]])[0].ids.tolist())
    before = tokenizer.encode(prompt, add_special_tokens=False)
    gap = _gap(model, prompt)
    answers = []
    for wording in wordings:
        whole, alone = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt + gap + wording, wording))
        if not alone or tokenizer.decode(alone) != tokenizer.decode(alone, skip_special_tokens=True):
            raise InputError(f"This model has no plain tokens for the answer {wording!r}. Give it another --wording.")
        # A prompt's last space can merge into the word, but the model has been given that space already.
        answers.append(np.array(whole[len(before) :] if whole[: len(before)] == before else alone, np.int64))
    return answers


def _gap(model: Any, prompt: str) -> str:
    """What the chat format writes between the generation prompt and the reply's first word."""
    chat = getattr(model, "processor", model.tokenizer)
    mark = "\N{SECTION SIGN}"
    if getattr(chat, "chat_template", None):
        turns = [
            {"role": role, "content": [{"type": "text", "text": text}] if hasattr(model, "processor") else text}
            for role, text in (("user", "a"), ("assistant", mark))
        ]
        asked = chat.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
        answered = chat.apply_chat_template(turns, tokenize=False)
        if answered.startswith(asked) and mark in answered:
            return answered[len(asked) : answered.index(mark)]
    return "" if prompt[-1].isspace() else " "


def _check_rivals(wordings: Sequence[str], answers: Sequence[np.ndarray]) -> None:
    """No end token is scored, so an answer that continues another could never win."""
    ordered = sorted(zip((answer.tolist() for answer in answers), wordings, strict=True))
    for (short, one), (long, other) in pairwise(ordered):
        if long[: len(short)] == short:
            raise InputError(f"{other!r} starts with {one!r}, so it can never be likelier. Give one another --wording.")


def _opened(task: PromptedModel) -> Any:
    try:
        return task.settings.open(task.trust_remote_code)
    except NoChatFormatError:
        recipe = replace(task.settings.recipe, template=WITHOUT_CHAT)
        return replace(task.settings, recipe=recipe).open(task.trust_remote_code)
