"""timm's checkpoints equal timm, and torchvision changes no pixel."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file

import featurestore
from tests.engine.tiny import opened

SWIN = dict(img_size=64, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "arguments", "view"),
    [
        ("test_resnet", {}, "mean"),
        ("swin_tiny_patch4_window7_224", SWIN, "mean"),
        ("test_vit", {"img_size": 64}, "patches"),
    ],
)
def test_timm(tmp_path, architecture, arguments, view):
    network = timm.create_model(architecture, num_classes=3, **arguments).eval()
    settings = dict(input_size=[3, 64, 64], mean=[0.4] * 3, std=[0.3] * 3, interpolation="bicubic", crop_pct=0.9)
    config = dict(architecture=architecture, num_classes=3, model_args=arguments, pretrained_cfg=settings)
    (tmp_path / "net").mkdir()
    (tmp_path / "net/config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "net/model.safetensors")
    image = noise()
    image.save(tmp_path / "photo.png")
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("rows", {"image": [str(tmp_path / "photo.png")], "split": ["train"]})
    featurestore.materialize(store, tmp_path / "net", precision="fp32", pooling=view)
    with torch.no_grad():
        states = network.forward_features(timm.data.create_transform(**settings)(image)[None])
        wanted = states[:, 1:].mean(1) if view == "patches" else network.forward_head(states, pre_logits=True)
    np.testing.assert_allclose(store.read(f"net:image:{view}").vectors, wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["vit", "clip", "idefics3", "tiny-llava"])
def test_every_kind_of_family_resizes_with_pillow(name):
    """The torch, ONNX and generative paths all take their pixels from here. Stored vectors were made with Pillow."""
    model = opened(name)
    picture = model.picture(noise())
    pixels = picture.pixels or model.prompts([[picture, "a"]])[0].extras["by_row"]
    by_backend = {}
    for backend in ("pil", "torchvision"):
        processor = tf.AutoImageProcessor.from_pretrained(
            model.checkpoint.folder, backend=backend, **model.recipe.image
        )
        by_backend[backend] = processor(images=[noise()], return_tensors="pt")["pixel_values"]
    assert torch.equal(pixels["pixel_values"], by_backend["pil"])
    assert not torch.equal(pixels["pixel_values"], by_backend["torchvision"])


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8))
