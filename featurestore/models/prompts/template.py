"""Prompt templates: plain text around {text} and {image}."""

import re

from featurestore.errors import InputError
from featurestore.models.recipe import CHAT

_FIELD = re.compile(r"\{(text|image)\}")


def check_template(template: str, takes_images: bool) -> None:
    """Refuse a template without exactly one {text}, or with an {image} that the model has no use for."""
    if template == CHAT:
        return
    fields = _FIELD.findall(template)
    if fields.count("text") != 1 or fields.count("image") > takes_images:
        images = ", and {image} at most once" if takes_images else ", and no {image} for this model"
        raise InputError(f"A prompt needs {{text}} once{images}, as in --prompt 'query: {{text}}'. Or give 'chat'.")


def fill(template: str, text: str, image: str = "") -> str:
    """Fill a template in one pass, so that braces in the user's text stay text."""
    return _FIELD.sub(lambda found: text if found[1] == "text" else image, template)
