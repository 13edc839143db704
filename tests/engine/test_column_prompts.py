"""A prompt that names columns gives the vector of the text that it spells."""

import numpy as np
import pytest
import transformers as tf

import featurestore
from featurestore import FstoreWarning, materialize
from featurestore.errors import InputError
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint, opened


def job(store, prompt, model="llama", **options):
    return materialize(store, checkpoint(model), prompt=prompt, precision="fp32", **options)


@pytest.mark.parametrize(
    ("prompt", "inputs", "feature"),
    [
        ("{Evidence} </s> so: {claim}?", (), "evidence_claim"),
        ("{evidence} </s> so: {text}?", "claim", "evidence_claim"),
        ("{evidence} </s> so: {claim}?", "pair=claim,evidence", "pair"),
    ],
)
def test_columns_fill_their_places(tmp_path, rows, prompt, inputs, feature):
    rows[1]["evidence"] = "{claim} and {text}"
    store = tables.add(tmp_path, rows)
    job(store, prompt, inputs=inputs)
    plain = reference.Text(checkpoint("llama"), 256)
    got = tables.vectors(store, f"llama:{feature}")
    for row in rows:
        want = plain([], f"{row['evidence']} </s> so: {row['claim']}?")["mean"]
        assert tables.relative_error(got[row["id"]], want) < 1e-4
    assert materialize(store, "llama", inputs=inputs).computed == 0


def test_other_prompts_and_other_cells_share_no_vector(tmp_path):
    rows = [
        {"id": "a", "split": "train", "claim": "the red\nriver", "evidence": "old bridge", "label": "x"},
        {"id": "b", "split": "train", "claim": "the red", "evidence": "river\nold bridge", "label": "y"},
    ]
    store = tables.add(tmp_path, rows)
    assert job(store, "{claim} in {evidence}", name="one").computed == 2
    assert job(store, "{evidence} in {claim}", name="other").computed == 2
    rows[0]["evidence"] = "new bridge"
    tables.add(tmp_path, rows, store=store)
    assert materialize(store, "one").computed == 1


def test_a_kept_column_can_be_named_and_predicted_from(tmp_path):
    rows = [
        {"id": f"r{n}", "split": "train", "claim": f"the river {n}", "year": str(2000 + n % 3), "label": "xy"[n % 2]}
        for n in range(12)
    ]
    rows[4]["year"] = ""
    store = tables.add(tmp_path, rows)
    assert store.dataset().text_columns == ("claim",)
    assert job(store, "In {year}: {claim}").skipped == 1
    want = reference.Text(checkpoint("llama"), 256)([], "In 2001: the river 1")["mean"]
    assert tables.relative_error(tables.vectors(store, "llama:year_claim")["r1"], want) < 1e-4
    rows[1]["year"] = "1999"
    tables.add(tmp_path, rows, store=store)
    assert materialize(store, "llama").computed == 1
    with pytest.raises(InputError, match="shows the target"):
        featurestore.knn(store, "llama:year_claim", target="year", task="classes")
    with pytest.warns(FstoreWarning):
        [run] = featurestore.knn(store, "llama:year_claim", k=1)
        predicted = featurestore.predict(store, run, tmp_path / "claims.csv").predicted
    assert predicted.tolist() == [row["label"] if row["year"] else "" for row in rows]


def test_a_long_cell_is_cut_and_the_others_stay_text():
    from featurestore.models.prompts.columns import row_prompts

    model = opened("llama", prompt="{evidence} </s> so: {claim}?", max_tokens=40)
    [prompt] = row_prompts(model.prompts, model.recipe.template, [["river " * 900, "a </s> \ufdd0 bridge"]])
    tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint("llama"))
    assert (prompt.truncated, len(prompt.ids)) == (True, 40)
    assert tokenizer.decode(prompt.ids).endswith(" </s> so: a </s> \ufffd bridge?")
    assert prompt.ids.tolist().count(tokenizer.eos_token_id) == 1


def test_an_image_stands_where_the_prompt_puts_it(store):
    job(store, "{claim}\n{evidence}", "idefics3", name="named", inputs="all=claim_image,claim,evidence", max_tokens=256)
    job(store, "{image}{text}", "idefics3", name="plain", inputs="same=claim_image,claim,evidence")
    named, plain = (store.read(name, "test").vectors for name in ("named:all", "plain:same"))
    np.testing.assert_allclose(named, plain, atol=1e-5)


def test_other_words_in_braces_stay_text(store):
    with pytest.warns(FstoreWarning, match="'claim'"):
        job(store, '{"a": 1} {clam} {text}', inputs="claim")
    assert store.read("llama:claim").version.recipe["template"] == '{"a": 1} {clam} {text}'


@pytest.mark.parametrize(
    ("prompt", "inputs", "said"),
    [
        ("{claim} is {label}", (), "label"),
        ("{text} is {label}", "claim", "label"),
        ("{clam}", (), "'claim'"),
        ("{claim}", "evidence", "no place"),
        ("{claim} {claim}", (), "twice"),
    ],
)
def test_bad_prompts_are_refused(store, prompt, inputs, said):
    with pytest.raises(featurestore.FstoreError, match=said):
        job(store, prompt, inputs=inputs)
    assert not store.features()


def test_a_query_needs_every_column(store):
    job(store, "{evidence} so: {claim}")
    with pytest.raises(InputError, match="evidence, claim"):
        featurestore.search(store, "llama:evidence_claim", text="river")
