"""From a row's cells to token ids: the template is filled, users' text stays text, and only text is truncated."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore.models.prompts.control_tokens import control_tokens, spaced
from featurestore.models.prompts.prompt import Picture, Prompt, Shown
from featurestore.models.prompts.rendering import Render, join_texts
from featurestore.models.prompts.truncation import no_room_error, texts_last_first, without_huge_texts


class Prompter:
    """Turns rows into prompts of at most `max_tokens` tokens.

    `render` writes a row's whole prompt, image slots included. Start and end tokens are added here.
    """

    def __init__(self, tokenizer: Any, render: Render, max_tokens: int, add_special_tokens: bool = True) -> None:
        self.tokenizer = tokenizer
        self.render = render
        self.max_tokens = max_tokens
        self._lock = threading.Lock()  # a fast tokenizer changes its own settings on each call
        self._start, self._end = _special_tokens(tokenizer) if add_special_tokens else ([], [])
        self._controls = control_tokens(tokenizer)

    def __call__(self, rows: Sequence[Shown]) -> list[Prompt]:
        rows = [without_huge_texts(join_texts(row), self.max_tokens, self._count_tokens) for row in rows]
        prompts = []
        for row, ids in zip(rows, self._encode(rows), strict=True):
            truncated = len(ids) > self.max_tokens
            if truncated:
                ids = self._truncate(row, ids)
            pictures = tuple(cell for cell in row if isinstance(cell, Picture))
            prompts.append(Prompt(np.array(ids, np.int64), pictures, truncated))
        return prompts

    def _count_tokens(self, text: str) -> int:
        return len(self._encode([[text]])[0])

    def _encode(self, rows: Sequence[Shown]) -> list[list[int]]:
        """Each row's token ids, before truncation."""
        guarded = [any(isinstance(cell, str) and self._controls.search(cell) for cell in row) for row in rows]
        texts = ["" if guard else self.render(row) for row, guard in zip(rows, guarded, strict=True)]
        with self._lock:
            encoded = self.tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
            )["input_ids"]
            for index in np.flatnonzero(guarded).tolist():
                encoded[index] = self._encode_guarded(rows[index])
        return [self._wrapped(ids) for ids in encoded]

    def _encode_guarded(self, row: Shown) -> list[int]:
        """Tokenize a row whose text spells a control token, so that it stays text."""
        # Where the template has no control token of its own, the prompt can still be tokenized in one piece.
        if not self._controls.search(self.render(["a" if isinstance(cell, str) else cell for cell in row])):
            ids = self.tokenizer.encode(
                self.render(row), add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            tokens = set(self.tokenizer.convert_ids_to_tokens(ids)) - {self.tokenizer.unk_token}
            if not any(map(self._controls.fullmatch, tokens)):
                return ids
        try:
            return self._encode_in_pieces(row)
        except ValueError:
            # This vocabulary makes the control token from its plain spelling too, so a space breaks the spelling.
            return self.tokenizer.encode(
                self.render(spaced(row, self._controls)), add_special_tokens=False, verbose=False
            )

    def _encode_in_pieces(self, row: Shown) -> list[int]:
        """Tokenize the control tokens that a row's texts spell apart from the rest, as plain text."""
        from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

        return encode_marked_chat(self.tokenizer, self.render(mark_control_tokens(row, self._controls)))

    def _wrapped(self, ids: list[int]) -> list[int]:
        """Add the start and end tokens, unless the template wrote them."""
        start = [] if ids[: len(self._start)] == self._start else self._start
        end = [] if self._end and ids[-len(self._end) :] == self._end else self._end
        return start + ids + end

    def _truncate(self, row: Shown, ids: list[int]) -> list[int]:
        """Shorten the last text, then the one before it. Images and the template stay whole."""
        cells = list(row)
        for at in texts_last_first(cells):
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
        raise no_room_error(self.max_tokens, len(ids))


def common_prefix(one: Any, other: Any) -> int:
    """How many leading items two sequences share."""
    size = min(len(one), len(other))
    differing = np.flatnonzero(np.asarray(one[:size]) != np.asarray(other[:size]))
    return int(differing[0]) if len(differing) else size


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    bare, wrapped = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    at = next(index for index in range(len(wrapped)) if wrapped[index : index + len(bare)] == bare)
    return wrapped[:at], wrapped[at + len(bare) :]
