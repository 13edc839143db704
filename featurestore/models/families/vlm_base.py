"""What packed vision-language families share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import transformers
from PIL.Image import Image

from featurestore.models.base import PackedModel, Picture, Prompt, Shown, Tensors, joined
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.loading import pretrained, tower_of
from featurestore.models.pixels import load_image_processor, preprocess
from featurestore.models.precision import default_precision
from featurestore.models.prompts.prompter import Prompter
from featurestore.models.prompts.rendering import Render, renderer
from featurestore.models.recipe import CHAT, Recipe
from featurestore.models.traits import Traits


class VisionLanguageModel(PackedModel):
    """A vision tower whose output fills the image slots of a language model's prompt."""

    template: ClassVar[str] = CHAT
    image_defaults: ClassVar[dict[str, Any]] = {}
    vision_side: ClassVar[list[str]]  # the modules that stay unquantized
    adds_start_token: ClassVar[bool] = True

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.image_processor = load_image_processor(checkpoint, recipe.image)
        self.processor = self.load_processor()
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.image_token_id = self.config.image_token_id
        render = self.renderer(recipe.template)
        self.prompter = Prompter(self.tokenizer, render, recipe.max_tokens, self.adds_start_token)

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        text = cls.read_config(checkpoint).get_text_config()
        return Traits(
            {"joint": tower_of(text)},
            token_limit=text.max_position_embeddings,
            template=cls.template,
            image=cls.image_defaults,
            unquantized=cls.vision_side,
            precision=default_precision(tower_of(text)),
            generative=True,
        )

    @property
    def text_model(self) -> Any:
        return self.network.language_model

    def load_processor(self) -> Any:
        """What holds the tokenizer, the chat format and the image token."""
        return pretrained(transformers.AutoProcessor, self.checkpoint)

    def renderer(self, template: str) -> Render:
        """How this family writes a row under a template."""
        return renderer(template, self.processor, self.image_text)

    @abstractmethod
    def image_tokens(self, pixels: Tensors) -> int:
        """How many positions a preprocessed image takes in a prompt."""

    @abstractmethod
    def image_text(self, number: int, picture: Picture) -> str:
        """The text that stands for a prompt's n-th image, with one image token for each slot."""

    def picture(self, image: Image) -> Picture:
        pixels = preprocess(self.image_processor, image, self.dtype)
        return Picture(pixels, self.image_tokens(pixels))

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        return self.prompter(rows)

    def encode_images(self, pictures: Sequence[Picture]) -> Sequence[torch.Tensor]:
        pixels = joined([picture.pixels for picture in pictures], self.device)
        features = torch.cat(list(self.network.get_image_features(**pixels).pooler_output))
        return features.view(len(pictures), -1, features.shape[-1]).unbind()
