"""Rows that a tokenizer or an image processor rejects: each gets its reason, and the job goes on.

A failure counts against a row only if a plain row of the same kind passes. Otherwise it is the model's, and is raised.
"""

from collections.abc import Sequence
from functools import partial

from PIL import Image

from featurestore.errors import FstoreError, ModelError, reason_of
from featurestore.models import families
from featurestore.models.base import Model, Picture, Prompt, Shown
from featurestore.models.families.stability import PLAIN_TEXT, plain_image
from featurestore.models.prompts.columns import row_prompts
from featurestore.util.batching import is_out_of_memory

NO_TOKENS = "the model's tokenizer finds no tokens in the text"


def picture_or_reason(model: Model, image: Image.Image) -> Picture | str:
    """An image as the model takes it, or else why its processor rejects it."""
    try:
        return model.picture(image)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        with families.explained(model.checkpoint):
            model.picture(plain_image())
        return f"the model's processor refused the image: {reason_of(error)}"


def prompts_or_reasons(model: Model, rows: Sequence[Shown], template: str = "{text}") -> list[Prompt | str]:
    """Each row's prompt, or else why it has none. Rows are prepared together, and halved to find one that fails.

    With the recipe's `template`, each row must have a text for every column that it names.
    """
    make = partial(row_prompts, model.prompts, template)
    if not rows:
        return []
    try:
        return [prompt if prompt.tokens else NO_TOKENS for prompt in make(rows)]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        failure = error
    if len(rows) > 1:
        half = len(rows) // 2
        return prompts_or_reasons(model, rows[:half], template) + prompts_or_reasons(model, rows[half:], template)
    plain = [PLAIN_TEXT if isinstance(cell, str) else model.picture(plain_image()) for cell in rows[0]]
    try:
        make([plain])
    except FstoreError:
        raise
    except Exception as error:
        kinds = " and ".join("text" if isinstance(cell, str) else "an image" for cell in plain)
        raise ModelError(
            f"{model.checkpoint.source} takes no row of {kinds}: {reason_of(error)}. Name other inputs with --input."
        ) from error
    if isinstance(failure, FstoreError):
        return [str(failure)]
    return [f"the model's tokenizer or processor refused the row: {reason_of(failure)}"]


def accepted_prompts(model: Model, rows: Sequence[Shown]) -> list[Prompt]:
    """The prompts of those rows that have one."""
    return [outcome for outcome in prompts_or_reasons(model, rows) if isinstance(outcome, Prompt)]
