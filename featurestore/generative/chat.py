"""Rows as one user turn of a model's chat format, and answers as the tokens that would follow it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featurestore.engine.plan import Window
from featurestore.engine.rows.prepare import Preparer
from featurestore.errors import InputError
from featurestore.generative.task import PromptedModel
from featurestore.models.base import Prompt
from featurestore.models.prompts.rendering import NoChatFormatError

WITHOUT_CHAT = "{text}\nAnswer:"
MOST_CHARACTERS_PER_TOKEN = 32  # bounds the search for where to truncate


class Asked(NamedTuple):
    """Some rows, ready for the model. Each field is keyed by the rows' positions."""

    prompts: dict[int, list[Prompt]]  # one for each step of the question
    truncated: dict[int, bool]  # by the token limit or by `max_words`
    unreadable: dict[int, str]  # why a row has no prompts


class Chat:
    """Turns rows into the prompts of a question, and holds the tokens of its possible answers."""

    def __init__(self, prompted: PromptedModel, threads: Executor) -> None:
        self.prompted = prompted
        self.model = _opened(prompted)
        self.answers = answer_tokens(self.model, prompted.question.choices)
        if not prompted.new_tokens:
            _check_no_prefixes(prompted.question.choices, self.answers)
        room = max(prompted.new_tokens, *map(len, self.answers))
        self.limit = min(prompted.settings.recipe.max_tokens, prompted.settings.traits.token_limit - room)
        self._preparer = Preparer(self.model, threads)

    def __call__(self, split: str, positions: Sequence[int]) -> Asked:
        question = self.prompted.question
        rows = self.prompted.cells(split, positions)
        turns = [(at, step) for at in range(len(rows)) for step in range(len(question.templates))]
        shown = [(*self._images(rows[at]), self._text(step, rows[at])) for at, step in turns]
        prepared = self._preparer(Window(np.empty(0), shown, []))
        prompts: dict[int, list[Prompt]] = {}
        for prompt, place in prepared.prompts.items():
            at, step = turns[place]
            if not self._fits(prompt):
                prompt = self._truncated_prompt(step, rows[at])
            prompts.setdefault(positions[at], []).append(prompt)
        too_wordy = self.prompted.exceeds_max_words(split, list(prompts))
        truncated = {
            position: shortened or any(prompt.truncated for prompt in steps)
            for (position, steps), shortened in zip(prompts.items(), too_wordy, strict=True)
        }
        unreadable = {positions[turns[place][0]]: why for place, why in prepared.unreadable.items()}
        return Asked(prompts, truncated, unreadable)

    def _images(self, row: Mapping[str, Any]) -> list[Any]:
        return list(dict.fromkeys(row[column] for column in self.prompted.question.images))

    def _text(self, step: int, row: Mapping[str, Any], length: int | None = None) -> str:
        question = self.prompted.question
        return question.text(step, {column: row[column][:length] for column in question.texts})

    def _fits(self, prompt: Prompt) -> bool:
        return not prompt.truncated and len(prompt.ids) <= self.limit

    def _truncated_prompt(self, step: int, row: Mapping[str, Any]) -> Prompt:
        """Truncate a row's longest cells until it fits. The instruction and all that follows a cell stay."""
        pictures: list[Any] = [self._preparer.pictures[image].result() for image in self._images(row)]

        def within(length: int) -> Prompt:
            return self.model.prompts([[*pictures, self._text(step, row, length)]])[0]

        longest = max((len(row[column]) for column in self.prompted.question.texts), default=0)
        sizes = range(min(longest, MOST_CHARACTERS_PER_TOKEN * self.limit))
        length = bisect_left(sizes, True, key=lambda size: not self._fits(within(size))) - 1
        if length < 1:
            raise InputError(
                f"The prompt and its images fill all {self.limit:,} tokens, and leave no room for the row. "
                "Shorten the prompt, or raise --max-tokens."
            )
        return replace(within(length), truncated=True)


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


def _check_no_prefixes(wordings: Sequence[str], answers: Sequence[np.ndarray]) -> None:
    """Refuse an answer that continues another. No end token is scored, so it could never win."""
    ordered = sorted(zip((answer.tolist() for answer in answers), wordings, strict=True))
    for (short, one), (long, other) in pairwise(ordered):
        if long[: len(short)] == short:
            raise InputError(f"{other!r} starts with {one!r}, so it can never be likelier. Give one another --wording.")


def _opened(prompted: PromptedModel) -> Any:
    """The model with its chat format, or with a plain template if it has none."""
    try:
        return prompted.settings.open(prompted.trust_remote_code)
    except NoChatFormatError:
        recipe = replace(prompted.settings.recipe, template=WITHOUT_CHAT)
        return replace(prompted.settings, recipe=recipe).open(prompted.trust_remote_code)
