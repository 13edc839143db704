"""The plain one-row transformers result, which every path of the engine must equal."""

import torch
import transformers as tf

from tests.engine.tables import relative_error, shown, vectors


def pooled(output, length=None):
    states = output.last_hidden_state[0]
    states = states.flatten(1).T if states.ndim == 3 else states[:length]
    views = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}
    if output.hidden_states[1].ndim == 3:
        views |= {f"mean-l{layer}": output.hidden_states[layer][0, :length].mean(0) for layer in (0, 1)}
    return {name: vector.float().numpy() for name, vector in views.items()}


class Reference:
    """Called with a row's images and text, it gives every view."""

    def __init__(self, source, **options):
        self.source = source
        self.model = tf.AutoModel.from_pretrained(source, **{"dtype": torch.float32} | options).eval()

    @torch.inference_mode()
    def __call__(self, images, text):
        return self.views(images, text)


class Text(Reference):
    def __init__(self, source, limit, **options):
        super().__init__(source, **options)
        self.tokenizer = tf.AutoTokenizer.from_pretrained(source)
        self.limit = limit

    def views(self, images, text):
        ids = self.tokenizer(text, truncation=True, max_length=self.limit, return_tensors="pt")["input_ids"]
        network = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        return pooled(network(input_ids=ids, output_hidden_states=True))


class Vision(Reference):
    def views(self, images, text):
        pixels = tf.AutoImageProcessor.from_pretrained(self.source, backend="pil")(images, return_tensors="pt")
        return pooled(self.model(**pixels, output_hidden_states=True))


class Dual(Reference):
    def __init__(self, source):
        super().__init__(source)
        self.tokenizer = tf.AutoTokenizer.from_pretrained(source)
        self.images = tf.AutoImageProcessor.from_pretrained(source, backend="pil")

    def views(self, images, text):
        if images:
            output = self.model.get_image_features(
                **self.images(images, return_tensors="pt"), output_hidden_states=True
            )
            return pooled(output) | {"projected": output.pooler_output[0].numpy()}
        cut = dict(truncation=True, max_length=self.model.config.text_config.max_position_embeddings)
        padding = "max_length" if self.model.config.model_type == "siglip" else False
        ids = self.tokenizer(text, padding=padding, return_tensors="pt", **cut)["input_ids"]
        output = self.model.get_text_features(ids, output_hidden_states=True)
        return pooled(output, len(self.tokenizer(text, **cut)["input_ids"])) | {
            "projected": output.pooler_output[0].numpy()
        }


class Chat(Reference):
    """One user turn. A text that is too long loses tokens from its end until the prompt fits."""

    def __init__(self, source, limit, image_options=None, **options):
        super().__init__(source, **options)
        self.processor = tf.AutoProcessor.from_pretrained(source)
        self.limit = limit
        self.processor.image_processor = tf.AutoImageProcessor.from_pretrained(
            source, backend="pil", **image_options or {}
        )

    def inputs(self, images, text):
        parts = [{"type": "image", "image": image} for image in images]
        if text:
            parts.append({"type": "text", "text": text})
        return self.processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def views(self, images, text):
        tokenizer = self.processor.tokenizer
        if (excess := self.inputs(images, text)["input_ids"].shape[1] - self.limit) > 0:
            text = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:-excess])
        return pooled(self.model(**self.inputs(images, text), output_hidden_states=True))


def assert_equal_rows(store, model, folder, rows, reference, tolerance=1e-4):
    """Compare every stored view of every input of a model."""
    features = [feature for feature in store.features() if feature.model == model]
    assert features
    for feature in features:
        columns = store.dataset().inputs[feature.input]
        want = {row["id"]: reference(*shown(folder, row, columns)) for row in rows}
        for view in feature.views:
            got = vectors(store, f"{feature.name}:{view}")
            assert got.keys() == want.keys()
            worst = max(relative_error(got[row], want[row][view]) for row in got)
            assert worst < tolerance, f"{feature.name}:{view}"
