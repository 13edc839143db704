import pytest
from hypothesis import given
from hypothesis import strategies as st

import featurestore
from featurestore.engine.onnx.plans import Plan, Range, read_plan, shipped_plans
from featurestore.engine.onnx.runtime.trt import profiles
from featurestore.errors import InputError
from tests.engine.tiny import checkpoint


def edited(folder, old, new):
    text = shipped_plans()["cpu"].read_text()
    assert old in text
    (folder / "plan.toml").write_text(text.replace(old, new, 1))
    return folder / "plan.toml"


@pytest.mark.parametrize(("name", "provider"), [("a100", "cuda"), ("h100", "cuda"), ("cpu", "cpu")])
def test_shipped_plans_work_by_name_from_any_folder(tmp_path, monkeypatch, name, provider):
    monkeypatch.chdir(tmp_path)
    assert read_plan(name) == read_plan(f"export/{name}.toml")
    assert read_plan(name).provider == provider


def test_a_plan_saved_by_notepad(tmp_path):
    (tmp_path / "plan.toml").write_text(shipped_plans()["cpu"].read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_plan(tmp_path / "plan.toml") == read_plan("cpu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"cpu"', '"cude"', "Did you mean 'cuda'"),
        ('"cpu"', "3", "provider: Expected str"),
        ('"fp32"', '"fp16"', "fp32 or int8"),
        ("fusions =", "fusion =", "fusion"),
        ("= false", '= "no"', "fusions: Expected bool"),
        ("{ typical = 16, max = 64 }", "[1, 64]", "batch: Expected object"),
        ("max = 64", "max = 8", "typical <= max"),
        ("batch_tokens = ", "batch_tokens = -", "above 0"),
        ("provider =", "provider", "Can't read"),
    ],
)
def test_a_mistake_in_a_plan_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_plan(edited(tmp_path, old, new))


def test_a_plan_shorter_than_the_recipe_is_refused(store, tmp_path):
    with pytest.raises(InputError, match="takes 32 tokens"):
        featurestore.export_model(store, checkpoint("bert"), plan=edited(tmp_path, "max = 8192", "max = 32"))


@given(st.integers(1, 8192), st.integers(1, 600), st.integers(1, 70000), st.integers(1, 600))
def test_every_batch_of_a_plan_fits_a_tensorrt_profile(limit, most_rows, budget, typical):
    plan = Plan("tensorrt", "fp16", False, Range(min(typical, most_rows), most_rows), Range(typical, 8192), budget)
    made = list(profiles(plan, [None], limit))
    assert all(least[axis] <= usual[axis] <= most[axis] for least, usual, most in made for axis in (0, 1))
    for length in range(1, limit + 1):
        assert any(plan.largest_batch(length) <= rows and length <= longest for *_, (rows, longest) in made)
