"""The probes of token views, against a plain one-row version of their formulas."""

import numpy as np
import pytest
import torch
from torch import nn

import featurestore
from featurestore.errors import InputError
from featurestore.probes.mlp.attention import TokenNetwork
from featurestore.util.arrays.tokens import Tokens
from tests.engine import tables
from tests.engine.tiny import checkpoint

WIDTHS = (8, 8, 12, 8)
IMAGES = (False, False, True, False)
VERIFIER = "bert:claim:tokens-l0+bert:evidence:tokens-l0"


def random_rows(count, widths, images):
    rng = np.random.default_rng(0)
    rows = np.empty((count, len(widths)), object)
    for row, place in np.ndindex(rows.shape):
        length = rng.integers(2, 300 if place else 9)
        ids = np.array([-2] + [-1] * (length - 1)) if images[place] else np.arange(length)
        rows[row, place] = Tokens(rng.standard_normal((length, widths[place]), np.float32), ids)
    return rows


def attend(own, claim, piece):
    """By torch's own attention layer, with the same weights and a key bias of any value."""
    width = piece.shape[1]
    layer = nn.MultiheadAttention(8, 1, kdim=width, vdim=width)
    matrices = {"q": own.query.weight, "k": own.key.weight, "v": own.value.weight}
    weights = {f"{name}_proj_weight": each for name, each in matrices.items()}
    if width == 8:
        weights = {"in_proj_weight": torch.cat(list(matrices.values()))}
    weights["in_proj_bias"] = torch.cat([own.query.bias, torch.ones(8), own.value.bias])
    layer.load_state_dict(weights | {"out_proj.weight": own.output.weight, "out_proj.bias": own.output.bias})
    return layer(claim, piece, piece)[0]


@torch.no_grad()
def test_the_verifier_equals_its_formulas_whatever_its_batch_mates():
    torch.manual_seed(0)
    network = TokenNetwork(WIDTHS, IMAGES, 3)
    text_layer, image_layer = network.attentions
    rows = random_rows(12, WIDTHS, IMAGES)
    for row, got in zip(rows, network(rows), strict=True):
        claim, first, image, second = (torch.from_numpy(tokens.vectors) for tokens in row)
        stances = []
        for layer, piece in ((text_layer, first), (text_layer, second), (image_layer, image[1:])):
            attended = attend(layer, claim, piece)
            fused = network.fusion(torch.cat([attended - claim, attended * claim], dim=1))
            stances.append(nn.LeakyReLU()(fused).max(dim=0).values)
        want = network.out(torch.cat([(stances[0] + stances[1]) / 2, stances[2]]))
        np.testing.assert_allclose(got, want, atol=1e-5)


@torch.no_grad()
def test_a_learned_query_pools_one_feature():
    network = TokenNetwork([8], [False], 2)
    nn.init.normal_(network.query)
    rows = random_rows(5, [8], [False])
    for [tokens], got in zip(rows, network(rows), strict=True):
        states = torch.from_numpy(tokens.vectors)
        pooled = nn.functional.scaled_dot_product_attention(network.query[None], states, states)[0]
        np.testing.assert_allclose(got, network.out(pooled), atol=1e-5)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Rows labelled by whether the claim's last word stands in the evidence, which neither tells alone."""
    folder = tmp_path_factory.mktemp("words")
    rng = np.random.default_rng(0)
    vocabulary = ["red", "blue", "river", "bridge", "photo", "crowd", "storm", "city"]
    rows = []
    for number in range(900):
        shuffled = rng.permutation(vocabulary)
        word = shuffled[rng.integers(4) if number % 2 else -1]
        rows.append(
            {"id": f"r{number}", "split": "train" if number < 700 else "val" if number < 800 else "test"}
            | {"claim": f"the {word}", "evidence": " ".join(["a", *shuffled[:4]]), "label": ["no", "yes"][number % 2]}
        )
    store = tables.add(folder, rows)
    options = dict(inputs=["claim", "evidence"], views=["tokens-l0", "mean-l0"], precision="fp32")
    featurestore.materialize(store, checkpoint("bert"), **options)
    return store, folder, rows


@pytest.mark.filterwarnings("ignore::featurestore.FstoreWarning")  # so few words make for repeated rows
@pytest.mark.slow
def test_it_learns_whether_a_word_stands_in_the_evidence_and_predicts(words):
    store, folder, rows = words
    [run] = featurestore.probe(store, VERIFIER, classifier="attention", lr=3e-3, epochs=12)
    assert run.macro_f1 > 0.9
    assert featurestore.logistic(store, "bert:claim+bert:evidence")[0].macro_f1 < 0.65

    reads = [store.read(feature, "test") for feature in VERIFIER.split("+")]
    np.testing.assert_allclose(
        featurestore.SavedClassifier(store, run)(*reads), run.predictions.probabilities, atol=1e-5
    )
    tables.add(
        folder,
        [{**row, "evidence": row["evidence"] + " a"} for row in rows[-20:]],
        "new",
        featurestore.open(folder / "other"),
    )
    predicted = featurestore.predict(store, run, folder / "new.csv")
    assert np.mean(predicted.predicted == [row["label"] for row in rows[-20:]]) > 0.7
    loaded = featurestore.load(run).predict([{name: row[name] for name in ("claim", "evidence")} for row in rows[800:]])
    np.testing.assert_allclose(loaded.probabilities, run.predictions.probabilities, atol=1e-4)
    featurestore.report(store, run, out=folder / "report.html")
    assert "a vector for each token" in (folder / "report.html").read_text()


def test_each_classifier_refuses_the_other_kind_of_view(words):
    store, _, _ = words
    with pytest.raises(InputError, match="a vector for each token"):
        featurestore.knn(store, "bert:claim:tokens-l0")
    with pytest.raises(InputError, match="name bert:evidence:tokens-l0"):
        featurestore.probe(store, "bert:claim:tokens-l0+bert:evidence", classifier="attention")


@pytest.mark.filterwarnings("ignore::featurestore.FstoreWarning")
def test_with_no_setup_it_takes_the_stored_token_views(words):
    store, _, _ = words
    [run] = featurestore.probe(store, classifier="attention", inputs="claim", epochs=1)
    assert run.setup == "bert:claim:tokens-l0"


def test_a_torch_dataset_gives_each_features_tokens(words):
    store, _, _ = words
    (claim, evidence), label = featurestore.torch_dataset(store, VERIFIER, "test")[1]
    np.testing.assert_array_equal(evidence, store.read("bert:evidence:tokens-l0", ids=["r801"]).vectors)
    assert (claim.shape[1], label) == (64, 1)
