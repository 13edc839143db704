"""A resident encoder on the engine, which runs every model."""

from collections.abc import Mapping, Sequence
from contextlib import closing

from featurestore.engine.backends import Machine
from featurestore.engine.encoder import Encoder, made_up_window
from featurestore.engine.resident import Content, Outcome, ResidentEncoder
from featurestore.engine.rows.windows import Window
from featurestore.models.prompts.columns import row_prompts
from featurestore.models.prompts.template import columns_of
from featurestore.models.settings import ModelSettings


class EngineEncoder(ResidentEncoder):
    def __init__(self, settings: ModelSettings, views: Mapping[str, Sequence[str]], machine: Machine) -> None:
        super().__init__(views)
        self.settings = settings
        samples = {tower: (made_up_window(tower), names) for tower, names in self.views.items()}
        self.engine = Encoder(settings, machine, samples)

    def compute(self, tower: str, contents: Sequence[Content]) -> list[Outcome]:
        window = Window.of(contents)._replace(names=["this row"] * len(contents))
        outcomes: dict[int, Outcome] = {}
        with closing(self.engine.embed([window], self.views[tower], len(contents))) as results:
            for encoded in results:
                outcomes |= encoded.unreadable
                for index, place in enumerate(encoded.places):
                    outcomes[place] = {view: vectors[index] for view, vectors in encoded.vectors.items()}
        return [outcomes[place] for place in range(len(contents))]

    def count_tokens(self, contents: Sequence[Content]) -> list[int]:
        prompts = row_prompts(self.engine.model.prompts, self.settings.recipe.template, contents)  # type: ignore[arg-type]
        return [prompt.extras.get("length", prompt.tokens) for prompt in prompts]

    def width(self, tower: str, view: str) -> int:
        """The length of a view's vectors."""
        [row, *_] = made_up_window(tower).rows
        template = self.settings.recipe.template
        cells = 1 if tower == "image" else len(columns_of(template)) + ("{text}" in template)
        return self.engine.encode([row * max(1, cells)], view).shape[1]
