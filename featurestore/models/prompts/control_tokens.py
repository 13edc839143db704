"""Keeping a user's text from spelling a model's control tokens."""

import re
from typing import Any

from featurestore.models.prompts.prompt import Shown


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """A pattern for special tokens, and for added ones that look special: some checkpoints don't flag `<image>`."""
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
