"""Qwen's tiktoken vocabulary, and prompts in which only the template can write a special token."""

import base64
import re
import unicodedata
from collections.abc import Sequence

import tiktoken

from featurestore.errors import ModelError
from featurestore.models.base import Shown
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.prompts.prompter import Prompter
from featurestore.models.prompts.rendering import Render

PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]
IMAGE_TAGS = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<img>", "</img>", "<imgpad>"]
# Two marks that valid text never holds, being halves of surrogate pairs.
ESCAPE = "\udbf0"  # after a "<": no special token starts here
SEAM = "\udbf1"  # what stands on either side is encoded apart
CHATML = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    f"<|im_start|>user\n{SEAM}{{text}}<|im_end|>\n<|im_start|>assistant\n"
)


class QwenTokenizer:
    """Qwen's tokenizer, with methods named as in transformers. It adds no start or end token."""

    def __init__(self, checkpoint: Checkpoint, with_images: bool) -> None:
        file = checkpoint.folder / "qwen.tiktoken"
        if not file.exists():
            raise ModelError(f"{checkpoint.source} has no qwen.tiktoken. Copy it there from the original checkpoint.")
        lines = (line.split() for line in file.read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        special = SPECIAL + IMAGE_TAGS if with_images else SPECIAL
        self.special = {token: rank for rank, token in enumerate(special, len(ranks))}
        self.all_special_ids = list(self.special.values())
        self.pad_token_id = self.special["<|endoftext|>"]
        self.eos_token_id = self.special["<|im_end|>"]
        self._breaks = re.compile(f"({'|'.join(map(re.escape, self.special))})|{SEAM}")
        self._core = tiktoken.Encoding("qwen", pat_str=PIECES, mergeable_ranks=ranks, special_tokens=self.special)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = []
        for piece in self._breaks.split(text):
            if piece in self.special:
                ids.append(self.special[piece])
            elif piece:
                ids += self._core.encode_ordinary(unicodedata.normalize("NFC", piece.replace(ESCAPE, "")))
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of some ids. Those past the vocabulary, which the embedding table has room for, are skipped."""
        end = self.pad_token_id if skip_special_tokens else self._core.n_vocab
        return self._core.decode([int(token) for token in ids if token < end])


class QwenPrompter(Prompter):
    """A prompter that escapes users' text in the way that `QwenTokenizer` understands."""

    def __init__(self, tokenizer: QwenTokenizer, render: Render, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.render = render
        self.max_tokens = max_tokens

    def _encode(self, rows: Sequence[Shown]) -> list[list[int]]:
        escaped = ([cell.replace("<", f"<{ESCAPE}") if isinstance(cell, str) else cell for cell in row] for row in rows)
        return [self.tokenizer.encode(self.render(row)) for row in escaped]
