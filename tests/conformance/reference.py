"""What plain transformers gives for one row. Nothing here comes from fstore."""

from contextlib import suppress

import torch
import transformers as tf
from PIL import Image

from tests.conformance.architectures import parameters


class Reference:
    """A checkpoint in the class that it was saved with. Called with a row's image and text, it gives the views."""

    def __init__(self, network_class, folder):
        self.folder = folder
        self.whole = network_class.from_pretrained(folder, dtype=torch.float32).eval()
        self.config = self.whole.config
        self.config.use_cache = False
        self.body = self.whole
        if not isinstance(self.whole, tf.MODEL_MAPPING.get(type(self.config), ())):
            self.body = self.whole.base_model
        self.limit = None  # in tokens

    @torch.inference_mode()
    def __call__(self, image, text):
        return self.views(image, text)

    def tokens(self, text, **options):
        tokenizer = tf.AutoTokenizer.from_pretrained(self.folder)
        cut = dict(truncation=bool(self.limit), max_length=self.limit, split_special_tokens=True)
        return dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False, **cut | options))

    def pixels(self, image):
        processor = tf.AutoImageProcessor.from_pretrained(self.folder, backend="pil")
        outputs = processor(images=[image], return_tensors="pt")
        return {name: value for name, value in outputs.items() if torch.is_tensor(value)}


class Text(Reference):
    """Of an encoder-decoder, the encoder's states."""

    takes = "text"

    def views(self, image, text):
        network = self.whole.get_encoder() if self.config.is_encoder_decoder else self.body
        return pooled(network(**self.tokens(text), output_hidden_states=True))


class Vision(Reference):
    takes = "image"

    def network(self):
        return self.body

    def views(self, image, text):
        network = self.network()
        pixels = self.pixels(image)
        first, *others = parameters(network)
        named = {
            name: value
            for name in others
            for key, value in pixels.items()
            if key in (name, f"image_{name.removeprefix('pixel_')}")
        }
        main = pixels["pixel_values"] if "pixel_values" in pixels else pixels[first]
        output = network(main, **named, output_hidden_states=hasattr(self.config, "num_hidden_layers"))
        views = pooled(output)
        patch = getattr(self.config, "patch_size", None)
        states = last_states(output)
        if main.ndim == 4 and states.ndim == 3 and type(patch) is int and not hasattr(self.config, "depths"):
            count = (main.shape[2] // patch) * (main.shape[3] // patch)
            views["patches"] = states[0, -count:].mean(0).numpy()
        return views


class ImageEncoder(Vision):
    """The image encoder of a model whose own output is text, masks or boxes."""

    def network(self):
        parts = [self.whole.get_encoder("image"), self.whole.get_encoder()]
        parts += [part for part in self.whole.modules() if isinstance(part, tf.PreTrainedModel)]
        inner = [part for part in parts if part not in (self.whole, self.body)]
        return next(part for part in inner if next(iter(parameters(part))) in ("pixel_values", "flattened_patches"))


class Dual(Reference):
    takes = "text or image"

    def views(self, image, text):
        if image:
            pixels = self.pixels(image)
            output = self.whole.get_image_features(**pixels, output_hidden_states=True)
            length = pixels["pixel_attention_mask"].sum() if "pixel_attention_mask" in pixels else None
        else:
            tokens = self.tokens(text)
            length = tokens["input_ids"].shape[1]
            if self.config.model_type.startswith("siglip"):  # as its model card says
                tokens = self.tokens(
                    text, padding="max_length", padding_side="right", max_length=64, return_attention_mask=False
                )
            output = self.whole.get_text_features(**tokens, output_hidden_states=True)
        views = pooled(output, length)
        return views | ({"projected": output.pooler_output[0].numpy()} if output.pooler_output.ndim == 2 else {})


class Joint(Reference):
    """One user turn, or the bare text where there is no chat format. A long text loses words, one token each."""

    takes = "text and images"

    def __init__(self, network_class, folder):
        super().__init__(network_class, folder)
        self.processor = tf.AutoProcessor.from_pretrained(folder)
        assert self.processor.image_processor
        if self.config.model_type != "fuyu":  # which transformers runs with torchvision alone
            self.processor.image_processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")

    def inputs(self, image, text):
        if self.processor.chat_template:
            parts = [{"type": "image"}] if image else []
            if text:
                parts.append({"type": "text", "text": text})
            text = self.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = self.processed(image, text)
        inputs.pop("labels", None)
        return dict(inputs.to(dtype=torch.float32))

    def processed(self, image, text):
        """Some processors take a list of images for each text, and some want a placeholder in the text."""
        if not image:
            return self.processor(text=[text], return_tensors="pt")
        for images in ([[image]], [image]):
            with suppress(ValueError):
                return self.processor(text=[text], images=images, return_tensors="pt")
        marked = text if self.processor.chat_template else self.processor.image_token + text
        return self.processor(text=[marked], images=[image], return_tensors="pt")

    def views(self, image, text):
        inputs = self.inputs(image, text)
        if self.limit and (excess := inputs["input_ids"].shape[1] - self.limit) > 0:
            inputs = self.inputs(image, " ".join(text.split(" ")[:-excess]))
        if self.config.is_encoder_decoder and "decoder_input_ids" in parameters(self.body):
            output = self.body(**inputs, decoder_input_ids=torch.ones(1, 1, dtype=torch.int64), use_cache=False)
            return pooled(tf.modeling_outputs.BaseModelOutput(output.encoder_last_hidden_state))
        output = self.body(**inputs, output_hidden_states=True, use_cache=False)
        return pooled(output.get("language_model_outputs", output))


def ways_to_run(kind):
    """The references that may fit an architecture. The first that runs says what it takes."""
    return {"text": [Text], "image": [Vision, ImageEncoder], "dual": [Dual], "joint": [Joint]}[kind]


def last_states(output):
    """The last hidden state or feature map; or, of a class with a language model's head, the states under that."""
    if "last_hidden_state" in output:
        return output.last_hidden_state
    if "feature_maps" in output:
        return output.feature_maps[-1]
    assert hasattr(output, "cache") or "pooler_output" in output, "it gives no states"
    return output["hidden_states"][-1]


def pooled(output, length=None):
    last = last_states(output)
    states = positions(last)[:length]
    views = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}
    layers = output.get("hidden_states") or ()
    if len(layers) > 2 and getattr(layers[1], "shape", None) == last.shape:
        views["mean-l1"] = positions(layers[1])[:length].mean(0)
    return {name: vector.float().numpy() for name, vector in views.items()}


def positions(states):
    """One row's states as (positions, width). A square feature map has its width on the axis that differs."""
    if states.ndim == 2:
        return states
    if states.ndim == 3:
        return states[0]
    [feature_map] = states
    if feature_map.shape[0] == feature_map.shape[1] != feature_map.shape[2]:
        return feature_map.flatten(0, 1)
    return feature_map.flatten(1).T


def opened(path):
    return Image.open(path).convert("RGB") if path else None
