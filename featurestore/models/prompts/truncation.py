"""What every way of truncating a row shares: only text is shortened, and the last text goes first."""

from collections.abc import Callable

from featurestore.errors import InputError
from featurestore.models.prompts.prompt import Shown

CHARACTERS_PER_TOKEN = 16  # a generous first guess


def without_huge_texts(row: Shown, max_tokens: int, count_tokens: Callable[[str], int]) -> Shown:
    """The row, with each huge text reduced to a start that is still far past the limit.

    Tokenizing takes hundreds of bytes for each character, so the rest must never reach the tokenizer.
    """
    return [_long_start(cell, max_tokens, count_tokens) if isinstance(cell, str) else cell for cell in row]


def texts_last_first(row: Shown) -> list[int]:
    """The indexes of a row's texts, in the order in which they are truncated."""
    return [index for index in reversed(range(len(row))) if isinstance(row[index], str)]


def no_room_error(max_tokens: int, needed: int) -> InputError:
    return InputError(
        f"A limit of {max_tokens:,} tokens leaves no room: a row's template and images take {needed:,}. "
        "Raise --max-tokens."
    )


def _long_start(text: str, max_tokens: int, count_tokens: Callable[[str], int]) -> str:
    length = CHARACTERS_PER_TOKEN * max_tokens
    while len(text) > 2 * length:
        if count_tokens(text[:length]) > 2 * max_tokens:
            return text[:length]
        length *= 2
    return text
