"""From a row's cells to token ids: the template is filled, users' text stays text, and only text is cut."""

import itertools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from featurestore.errors import InputError
from featurestore.models.base import Picture, Prompt, Shown
from featurestore.models.prompts.template import fill
from featurestore.models.recipe import CHAT

Render = Callable[[Shown], str]
AMPLE_LETTERS_A_TOKEN = 16


class NoChatFormatError(InputError):
    """A chat turn was asked of a base model."""


class Prompter:
    """`render` writes a row's whole prompt, image slots included. Start and end tokens are added here."""

    def __init__(self, tokenizer: Any, render: Render, max_tokens: int, add_special_tokens: bool = True) -> None:
        self.tokenizer = tokenizer
        self.render = render
        self.max_tokens = max_tokens
        self._lock = threading.Lock()  # a fast tokenizer changes its own settings on each call
        self._start, self._end = _special_tokens(tokenizer) if add_special_tokens else ([], [])
        self._controls = control_tokens(tokenizer)

    def __call__(self, rows: Sequence[Shown]) -> list[Prompt]:
        rows = [[self._enough_of(cell) for cell in join_texts(row)] for row in rows]
        prompts = []
        for row, ids in zip(rows, self._encode(rows), strict=True):
            cut = len(ids) > self.max_tokens
            pictures = tuple(cell for cell in row if isinstance(cell, Picture))
            prompts.append(Prompt(np.array(self._cut(row, ids) if cut else ids, np.int64), pictures, cut))
        return prompts

    def _enough_of(self, cell: Any) -> Any:
        """Of a huge text, a start that still ends far past the cut. Tokenizing takes hundreds of bytes a letter."""
        letters = AMPLE_LETTERS_A_TOKEN * self.max_tokens
        while isinstance(cell, str) and len(cell) > 2 * letters:
            if len(self._encode([[cell[:letters]]])[0]) > 2 * self.max_tokens:
                return cell[:letters]
            letters *= 2
        return cell

    def _encode(self, rows: Sequence[Shown]) -> list[list[int]]:
        guarded = [any(isinstance(cell, str) and self._controls.search(cell) for cell in row) for row in rows]
        texts = [
            self.render(mark_control_tokens(row, self._controls) if guard else row)
            for row, guard in zip(rows, guarded, strict=True)
        ]
        with self._lock:
            encoded = self.tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
            )["input_ids"]
            for index in np.flatnonzero(guarded).tolist():
                encoded[index] = self._encode_guarded(rows[index], texts[index])
        return [self._wrapped(ids) for ids in encoded]

    def _encode_guarded(self, row: Shown, marked: str) -> list[int]:
        # Where the template has no control token of its own, the prompt can still be tokenized in one piece.
        if not self._controls.search(self.render(["a" if isinstance(cell, str) else cell for cell in row])):
            ids = self.tokenizer.encode(
                self.render(row), add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            tokens = set(self.tokenizer.convert_ids_to_tokens(ids)) - {self.tokenizer.unk_token}
            if not any(map(self._controls.fullmatch, tokens)):
                return ids
        try:
            return encode_marked_chat(self.tokenizer, marked)
        except ValueError:
            # This vocabulary makes the control token from its plain spelling too, so a space breaks the spelling.
            return self.tokenizer.encode(
                self.render(spaced(row, self._controls)), add_special_tokens=False, verbose=False
            )

    def _wrapped(self, ids: list[int]) -> list[int]:
        """Add the start and end tokens, unless the template wrote them."""
        start = [] if ids[: len(self._start)] == self._start else self._start
        end = [] if self._end and ids[-len(self._end) :] == self._end else self._end
        return start + ids + end

    def _cut(self, row: Shown, ids: list[int]) -> list[int]:
        """Shorten the last text, then the one before it. Images and the template stay whole."""
        cells = list(row)
        for at in reversed([index for index, cell in enumerate(cells) if isinstance(cell, str)]):
            # What two different texts have in common is the template.
            one, other = self._encode([[*cells[:at], stand_in, *cells[at + 1 :]] for stand_in in ("a", "the")])
            before = common_prefix(one, other)
            after = common_prefix(one[::-1], other[::-1])
            if before + after < self.max_tokens:
                return ids[: self.max_tokens - after] + one[len(one) - after :]
            cells[at] = ""
            [ids] = self._encode([cells])
            if len(ids) <= self.max_tokens and any(isinstance(cell, str) and cell for cell in cells):
                return ids
        raise too_short(self.max_tokens, len(ids))


def too_short(max_tokens: int, needed: int) -> InputError:
    return InputError(
        f"A limit of {max_tokens:,} tokens leaves no room: a row's template and images take {needed:,}. "
        "Raise --max-tokens."
    )


def renderer(template: str, chat: Any, image_text: Callable[[int, Picture], str] | None = None) -> Render:
    """How a template writes a row. `chat` holds the chat format; `image_text` writes the n-th image's slots."""
    if template == CHAT and not getattr(chat, "chat_template", None):
        raise NoChatFormatError("This model has no chat format. Give --prompt a template such as 'query: {text}'.")

    def render(row: Shown) -> str:
        pictures = [cell for cell in row if isinstance(cell, Picture)]
        slots = [image_text(number, picture) for number, picture in enumerate(pictures, 1)] if image_text else []
        if template == CHAT:
            return _chat_turn(chat, row, slots, multimodal=image_text is not None)
        if "{image}" in template:
            return fill(template, "\n".join(cell for cell in row if isinstance(cell, str)), "".join(slots))
        remaining = iter(slots)
        return fill(template, "".join(cell if isinstance(cell, str) else next(remaining) for cell in row))

    return render


def user_turn(row: Shown) -> list[dict[str, Any]]:
    parts = [{"type": "text", "text": cell} if isinstance(cell, str) else {"type": "image"} for cell in row]
    return [{"role": "user", "content": parts}]


def join_texts(row: Shown) -> Shown:
    """Neighbouring texts become one, a line each."""
    cells: list[Any] = []
    for is_text, run in itertools.groupby(row, key=lambda cell: isinstance(cell, str)):
        alike = list(run)
        cells += ["\n".join(map(str, alike))] if is_text else alike
    return cells


def common_prefix(one: Any, other: Any) -> int:
    size = min(len(one), len(other))
    differing = np.flatnonzero(np.asarray(one[:size]) != np.asarray(other[:size]))
    return int(differing[0]) if len(differing) else size


def _chat_turn(chat: Any, row: Shown, slots: list[str], multimodal: bool) -> str:
    turn = user_turn(row) if multimodal else [{"role": "user", "content": row[0]}]
    text = chat.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    if not slots:
        return text
    # A placeholder in the user's text has been marked by now, and is not one of the template's.
    marked = mark_control_tokens(chat.image_token, re.compile(re.escape(chat.image_token)))
    remaining = iter(slots)
    either = f"{re.escape(marked)}|{re.escape(chat.image_token)}"
    return re.sub(either, lambda found: found[0] if found[0] == marked else next(remaining), text)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    bare, wrapped = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    at = next(index for index in range(len(wrapped)) if wrapped[index : index + len(bare)] == bare)
    return wrapped[:at], wrapped[at + len(bare) :]


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Finds special tokens, and added ones that look like them: some checkpoints don't flag `<image>` as special."""
    added = tokenizer.added_tokens_decoder.values()
    tags = {token.content for token in added if token.special or re.fullmatch(r"<\|.+\|>|<image>", token.content)}
    longest_first = sorted(tags | set(tokenizer.all_special_tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def spaced(row: Shown, controls: re.Pattern[str]) -> Shown:
    """The row, with a space after the first letter of each control token that its texts spell."""
    return [
        controls.sub(lambda found: f"{found[0][0]} {found[0][1:]}", cell) if isinstance(cell, str) else cell
        for cell in row
    ]
