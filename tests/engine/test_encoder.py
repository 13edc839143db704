"""An encoder that stays loaded, on rows that are in no dataset."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import featurestore
from featurestore.datasets import open_image
from featurestore.engine.backends import Machine
from featurestore.engine.encoder import Encoder
from featurestore.engine.naming import model_settings
from featurestore.engine.rows.windows import Window, as_image
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions
from tests.engine import tables
from tests.engine.tiny import checkpoint


def loaded(store, name):
    return Encoder(model_settings(store, "claims", checkpoint(name), ModelOptions(precision="fp32")), Machine())


def test_threads_get_their_own_rows_stored_vectors(tmp_path, store, rows):
    featurestore.materialize(store, checkpoint("idefics3"), inputs="mm_claim", precision="fp32")
    want = tables.vectors(store, "idefics3:mm_claim")
    encoder = loaded(store, "idefics3")

    def errors(some):
        got = encoder.encode([[tmp_path / row["claim_image"], row["claim"]] for row in some])
        return [tables.relative_error(vector, want[row["id"]]) for vector, row in zip(got, some, strict=True)]

    with ThreadPoolExecutor(4) as threads:
        assert max(map(max, threads.map(errors, [rows[start:] for start in range(8)]))) < 1e-4


def test_a_loaded_encoder_leaves_torchs_settings_alone(store):
    def settings():
        with ThreadPoolExecutor(1) as new:
            return new.submit(torch.get_num_threads).result(), torch.backends.cuda.cudnn_sdp_enabled()

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        encoder = loaded(store, "llama")
        encoder.encode(["a red river"])
        assert settings() == (2, True)
    finally:
        torch.set_num_threads(before)


def test_bad_rows_are_named_and_the_encoder_goes_on(tmp_path, store, rows):
    encoder = loaded(store, "tiny-siglip")
    image = tmp_path / "0.png"
    for given, message in [
        ("a text", "Give a list"),
        (["a", " "], "empty text in row 1"),
        (["a\ud800"], "not valid Unicode"),
        ([image, b"<html>"], "image in row 1 can't be embedded"),
        ([image, "a"], "one kind at a time"),
        ([3], "not int"),
    ]:
        with pytest.raises(InputError, match=message):
            encoder.encode(given)
    assert len(encoder.encode([image, image])) == 2


def test_rows_get_the_digests_that_a_dataset_gives_them(tmp_path, store, rows):
    dataset = store.dataset().with_inputs({"all": ["claim_image", "evidence_image", "claim"]})
    tests = [row for row in rows if row["split"] == "test"]
    window = Window.of(
        [[tmp_path / row["claim_image"], tmp_path / row["evidence_image"], row["claim"]] for row in tests]
    )
    assert window.digests.tolist() == dataset.contents("all", "test").digests.tolist()


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("I;16", "png"), ("F", "tif")]
)
def test_an_image_is_the_same_as_a_path_as_bytes_and_from_pillow(tmp_path, mode, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 4), np.uint8)
    image = (
        Image.fromarray(pixels[..., 0].astype(np.uint16) * 200)
        if mode == "I;16"
        else Image.fromarray(pixels).convert(mode)
    )
    exif = Image.Exif()
    exif[0x0112] = 6  # lying on its side
    file = tmp_path / f"image.{suffix}"
    image.save(file, exif=exif)
    with Image.open(file) as opened:
        first, *others = (np.asarray(open_image(as_image(each))) for each in (file, file.read_bytes(), opened))
    for other in others:
        np.testing.assert_array_equal(other, first)
