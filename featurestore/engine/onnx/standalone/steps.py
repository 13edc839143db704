"""Finding the steps that prepare a graph's rows, and checking them against the model's own preparation."""

import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from featurestore.engine.onnx.cache import STEPS, Export
from featurestore.engine.onnx.rows import own_rows
from featurestore.engine.onnx.runtime.arrays import text_arrays
from featurestore.engine.onnx.standalone.graph import Graph
from featurestore.engine.onnx.standalone.pixels import ImageSteps
from featurestore.engine.onnx.standalone.texts import SIGLIP_TOKENIZER, TOKENIZER, TextPreparer, TextSteps
from featurestore.engine.resident import Content
from featurestore.errors import InputError, ModelError
from featurestore.models.prompts.columns import row_prompts
from featurestore.models.prompts.control_tokens import control_tokens
from featurestore.models.prompts.prompt import Prompt
from featurestore.models.recipe import CHAT
from featurestore.models.sentence import lowercases

OWN_IMAGES = 8
PIXEL_TOLERANCE = 1e-5
CONTROL_TOKENS = 12  # of a tokenizer that has hundreds
AWKWARD_TEXTS = (
    "a",
    "?",
    string.punctuation,
    "  Spaces,\ttabs\r\nand\n\nlines  ",
    "İstanbul's CAFÉ, cafe\u0301, Straße, ΟΔΟΣ, ﬁn, x²",
    "東京タワー، مرحبا, नमस्ते, \N{GRINNING FACE}\N{ZERO WIDTH JOINER}\N{NO-BREAK SPACE}½",
    "\N{ZERO WIDTH SPACE}",
    "nul\x00 and bell\x07 and \N{LOWER ONE EIGHTH BLOCK}",
    "{text} {image} <image> <|im_end|> [SEP] <s> </s> https://example.org/a?b=1",
)
ODD_SIZES = ((1, 1), (3, 3), (499, 1), (2, 301), (97, 64), (225, 223), (640, 481))
CONVNEXT_UNCROPPED = 384  # from this size on, its processor stretches an image


def write_steps(export: Export, model: Any, contents: Sequence[Content], inputs: Sequence[str]) -> None:
    """Let an export stand alone, by saving its steps beside it. A `ModelError` says why it can't."""
    graph = graph_of(export, steps_for(export.tower, model, contents, export.folder))
    given = text_arrays([Prompt(np.zeros(1, np.int64))], 0) if graph.text else ["pixel_values"]
    if not set(inputs) <= set(given):
        raise ModelError("Its graph takes inputs that only transformers makes.")
    (export.folder / STEPS).write_bytes(msgspec.json.encode(graph))


def steps_for(tower: str, model: Any, contents: Sequence[Content], folder: Path) -> TextSteps | ImageSteps:
    """A tower's steps, checked on awkward rows and on `contents`. A tokenizer's file is written to the folder."""
    return _text_steps(model, contents, folder) if tower == "text" else _image_steps(model, contents)


def graph_of(export: Export, steps: Any) -> Graph:
    gate = f"{export.gate['measure']} {export.gate['figure']:.4g}"
    return Graph(export.plan.precision, gate, export.may_pad, **{export.tower: steps})


def _text_steps(model: Any, contents: Sequence[Content], folder: Path) -> TextSteps:
    recipe = model.recipe
    if recipe.template == CHAT:
        raise ModelError("Its chat format needs transformers.")
    tokenizer = model.prompter.tokenizer
    fixed = getattr(model, "fixed_length", False)
    steps = TextSteps(
        template=recipe.template,
        max_tokens=recipe.max_tokens,
        special_tokens=list(tokenizer.all_special_tokens),
        unknown_token=tokenizer.unk_token,
        pad_id=tokenizer.pad_token_id or 0,
        tokenizer=_save_tokenizer(tokenizer, folder),
        lowercase=lowercases(model.checkpoint),
        fixed_length=model.config.text_config.max_position_embeddings if fixed else None,
    )
    bare = TextPreparer(steps, folder)
    for row in (*_awkward_rows(tokenizer, recipe.max_tokens, contents), *contents):
        if _ids(bare, row) != _ids(lambda rows: row_prompts(model.prompts, recipe.template, rows), row):
            raise ModelError("Its tokenizer gives other tokens without transformers.")
    return steps


def _save_tokenizer(tokenizer: Any, folder: Path) -> str:
    """Save the part of a transformers tokenizer that does its work, as it was loaded. Gives the file's name."""
    if type(tokenizer).__name__ == "SiglipTokenizer":
        (folder / SIGLIP_TOKENIZER).write_bytes(tokenizer.sp_model.serialized_model_proto())
        return SIGLIP_TOKENIZER
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError("Its tokenizer needs transformers.")
    bare = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    bare.no_truncation()
    bare.no_padding()
    bare.save(str(folder / TOKENIZER), pretty=False)
    return TOKENIZER


def _awkward_rows(tokenizer: Any, max_tokens: int, contents: Sequence[Content]) -> Iterator[Content]:
    """Texts that tokenizers differ on, in each cell of rows that are shaped as the user's."""
    pattern = control_tokens(tokenizer)
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    controls = [token for token in added if pattern.fullmatch(token)][:CONTROL_TOKENS]
    texts = [*AWKWARD_TEXTS, *controls, *(f"a{token}b and {token} too" for token in controls)]
    texts += ["many words, " * max_tokens, "many more words " * 4 * max_tokens, "x" * 40 * max_tokens]
    texts.append(f"{' '.join(controls)} and so on " * max_tokens)
    for count in {1, *map(len, contents)}:
        for text in texts:
            for place in range(count):
                yield tuple(text if index == place else "some plain words" for index in range(count))


def _ids(make: Any, row: Content) -> tuple[list[int], int | None] | None:
    """A row's tokens, and how many are pooled. It is None for a row that is refused."""
    with suppress(InputError):
        [prompt] = make([row])
        return prompt.ids.tolist(), prompt.extras.get("length")
    return None


def _image_steps(model: Any, contents: Sequence[Content]) -> ImageSteps:
    problem = "Its image processor does more than resize, crop and normalize."
    try:
        steps = _steps_of(model.image_processor)
    except (AttributeError, TypeError) as error:
        raise ModelError(problem) from error
    random = np.random.default_rng(0)
    odd = [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in ODD_SIZES]
    own: list[Any] = [image for (image,) in own_rows("image", contents, OWN_IMAGES)]
    for image in (*odd, *own):
        wanted = model.picture(image).pixels["pixel_values"][0].numpy()
        got = steps(image)
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=0, atol=PIXEL_TOLERANCE):
            raise ModelError(problem)
    return steps


def _steps_of(processor: Any) -> ImageSteps:
    """What a processor's settings say that it does."""
    size: Any = processor.size.shortest_edge or (int(processor.size.height), int(processor.size.width))
    crop = (processor.crop_size.height, processor.crop_size.width) if processor.do_center_crop else None
    if share := getattr(processor, "crop_pct", None):
        crop = (size, size)
        size = int(size / share) if size < CONVNEXT_UNCROPPED else crop
    return ImageSteps(
        size=size,
        resample=int(processor.resample),
        crop=crop,
        scale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=np.ravel(processor.image_mean if processor.do_normalize else 0.0).tolist(),
        deviation=np.ravel(processor.image_std if processor.do_normalize else 1.0).tolist(),
    )
