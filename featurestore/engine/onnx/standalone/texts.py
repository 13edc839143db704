"""Prompts for a text graph: the engine's own `Prompter`, over a tokenizer that needs no transformers."""

import string
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

from featurestore.models.prompts.columns import row_prompts
from featurestore.models.prompts.prompt import Prompt, Shown
from featurestore.models.prompts.prompter import Prompter
from featurestore.models.prompts.rendering import renderer

TOKENIZER = "tokenizer.json"
SIGLIP_TOKENIZER = "spiece.model"


class TextSteps(msgspec.Struct, frozen=True):
    """All that turns texts into a graph's ids, besides the tokenizer's file."""

    template: str
    max_tokens: int
    special_tokens: list[str]
    unknown_token: str | None
    pad_id: int
    tokenizer: str = TOKENIZER  # its file
    lowercase: bool = False
    fixed_length: int | None = None  # of a model that was trained on texts padded to one length


class TextPreparer:
    """Gives the prompts that the model's family gives. Packaging checks that it does."""

    def __init__(self, steps: TextSteps, folder: Path) -> None:
        self.steps = steps
        tokenizer: Any
        if steps.tokenizer == SIGLIP_TOKENIZER:
            tokenizer = _SiglipTokenizer(folder / SIGLIP_TOKENIZER, steps)
        else:
            tokenizer = _BareTokenizer(folder / TOKENIZER, steps)
        self._prompter = _BarePrompter(tokenizer, renderer(steps.template, None), steps.max_tokens)

    def __call__(self, rows: Sequence[Any]) -> list[Prompt]:
        return row_prompts(self._prompts, self.steps.template, rows)

    def _prompts(self, rows: Sequence[Any]) -> list[Prompt]:
        if self.steps.lowercase:
            rows = [[cell.lower() for cell in row] for row in rows]
        prompts = self._prompter(rows)
        if length := self.steps.fixed_length:
            for prompt in (prompt for prompt in prompts if prompt.tokens):
                prompt.extras["length"] = len(prompt.ids)
                prompt.ids = np.pad(prompt.ids, (0, length - len(prompt.ids)), constant_values=self.steps.pad_id)
        return prompts


class _BarePrompter(Prompter):
    def _encode_in_pieces(self, row: Shown) -> list[int]:
        raise ValueError("Only transformers tokenizes a prompt in pieces.")  # so the row's control tokens are spaced


class _BareTokenizer:
    """As much of a transformers tokenizer as `Prompter` uses."""

    def __init__(self, file: Path, steps: TextSteps) -> None:
        self._json = file.read_text(encoding="utf-8")
        self._core = Tokenizer.from_str(self._json)
        self.added_tokens_decoder = self._core.get_added_tokens_decoder()
        self.all_special_tokens = steps.special_tokens
        self.unk_token = steps.unknown_token

    def __call__(self, texts: list[str], add_special_tokens: bool, **_: Any) -> dict[str, list[list[int]]]:
        if len(texts) == 1:  # waking the library's threads would take longer than the text
            return {"input_ids": [self.encode(texts[0], add_special_tokens)]}
        encodings = self._core.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return {"input_ids": [encoding.ids for encoding in encodings]}

    def encode(self, text: str, add_special_tokens: bool, split_special_tokens: bool = False, **_: Any) -> list[int]:
        core = self._splitting if split_special_tokens else self._core
        return core.encode(text, add_special_tokens=add_special_tokens).ids

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [str(self._core.id_to_token(each)) for each in ids]

    @cached_property
    def _splitting(self) -> Tokenizer:
        """A copy that reads special tokens as plain text."""
        core = Tokenizer.from_str(self._json)
        core.encode_special_tokens = True
        return core


class _SiglipTokenizer:
    """SigLIP's, on SentencePiece itself. Its tokenizer.json splits some texts otherwise than transformers does."""

    SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes one
    WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)

    def __init__(self, file: Path, steps: TextSteps) -> None:
        from sentencepiece import SentencePieceProcessor

        self._core = SentencePieceProcessor(model_proto=file.read_bytes())
        self.added_tokens_decoder: dict[int, Any] = {}
        self.all_special_tokens = steps.special_tokens
        self.unk_token = str(steps.unknown_token)
        self._lead = len(self._core.encode(self.unk_token))

    def __call__(self, texts: list[str], add_special_tokens: bool, **_: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [self.encode(text, add_special_tokens) for text in texts]}

    def encode(self, text: str, add_special_tokens: bool, **_: Any) -> list[int]:
        spaced = self.SPACE + text.replace(self.SPACE, " ")
        plain = " ".join(spaced.lower().translate(self.WITHOUT_PUNCTUATION).split())
        ids = self._core.encode(self.unk_token + plain)[self._lead :]  # after a word, as transformers has it
        return [*ids, self._core.eos_id()] if add_special_tokens else ids

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self._core.id_to_piece(each) for each in ids]
