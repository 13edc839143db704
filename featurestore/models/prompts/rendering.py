"""Writing a row as the text of a prompt, from a template or the model's chat format."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from featurestore.errors import InputError
from featurestore.models.prompts.columns import wrong_cells_error
from featurestore.models.prompts.prompt import Picture, Shown
from featurestore.models.prompts.template import columns_of, fill
from featurestore.models.recipe import CHAT

Render = Callable[[Shown], str]


class NoChatFormatError(InputError):
    """A chat turn was asked of a base model."""


def renderer(template: str, chat: Any, image_text: Callable[[int, Picture], str] | None = None) -> Render:
    """How a template writes a row. `chat` holds the chat format; `image_text` writes the n-th image's slots."""
    if template == CHAT and not getattr(chat, "chat_template", None):
        raise NoChatFormatError("This model has no chat format. Give --prompt a template such as 'query: {text}'.")
    if columns_of(template) and "{image}" not in template:
        template = "{image}" + template

    def render(row: Shown) -> str:
        pictures = [cell for cell in row if isinstance(cell, Picture)]
        slots = [image_text(number, picture) for number, picture in enumerate(pictures, 1)] if image_text else []
        if len(pictures) == len(row) and columns_of(template):
            raise wrong_cells_error(template)
        if template == CHAT:
            return _chat_turn(chat, row, slots, multimodal=image_text is not None)
        if "{image}" in template:
            return fill(template, "\n".join(cell for cell in row if isinstance(cell, str)), "".join(slots))
        remaining = iter(slots)
        return fill(template, "".join(cell if isinstance(cell, str) else next(remaining) for cell in row))

    return render


def user_turn(row: Shown) -> list[dict[str, Any]]:
    """A row as one user message of a multimodal chat format."""
    parts = [{"type": "text", "text": cell} if isinstance(cell, str) else {"type": "image"} for cell in row]
    return [{"role": "user", "content": parts}]


def join_texts(row: Shown) -> Shown:
    """Join neighbouring texts into one, a line each."""
    cells: list[Any] = []
    for is_text, run in itertools.groupby(row, key=lambda cell: isinstance(cell, str)):
        alike = list(run)
        cells += ["\n".join(map(str, alike))] if is_text else alike
    return cells


def _chat_turn(chat: Any, row: Shown, slots: list[str], multimodal: bool) -> str:
    """A row in the chat format, with each image placeholder replaced by that image's slots."""
    turn = user_turn(row) if multimodal else [{"role": "user", "content": row[0]}]
    text = chat.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    if not slots:
        return text
    from transformers.utils.chat_template_utils import mark_control_tokens

    # A placeholder in the user's text has been marked by now, and is not one of the template's.
    marked = mark_control_tokens(chat.image_token, re.compile(re.escape(chat.image_token)))
    remaining = iter(slots)
    either = f"{re.escape(marked)}|{re.escape(chat.image_token)}"
    return re.sub(either, lambda found: found[0] if found[0] == marked else next(remaining), text)
