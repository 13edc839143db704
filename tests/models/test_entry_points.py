"""Model families that another package adds."""

import sys

import pytest

from featurestore import FstoreError, FstoreWarning, materialize
from featurestore.models.families import all_families, family_spec
from tests.engine import reference, tiny

SPECS = """
from featurestore.models.families import FamilySpec

GPT2 = FamilySpec("acme_family", ("gpt2", "llama"), code_version={version})
NO_TUPLE = FamilySpec("acme_family", "gpt2")
"""
FAMILY = """
from featurestore.models.families import any_text

class Family(any_text.Family):
    batches = 0

    def forward(self, prompts, layers):
        Family.batches += 1
        return super().forward(prompts, layers)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one entry point on sys.path, or replaces it."""
    site = tmp_path / "site"
    metadata = site / "acme-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (site / "acme_family.py").write_text(FAMILY)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("acme", "acme_family"):
            sys.modules.pop(name, None)

    def install(entry="acme_gpt2 = acme:GPT2", version=1):
        (metadata / "entry_points.txt").write_text(f"[fstore.families]\n{entry}\n")
        (site / "acme.py").write_text(SPECS.format(version=version))
        monkeypatch.syspath_prepend(site)
        forget()

    yield install
    forget()


def embed(store, model):
    return materialize(store, tiny.checkpoint(model), inputs="claim", precision="fp32")


def test_an_installed_family_embeds_its_model_type(store, rows, tmp_path, install):
    install()
    computed = embed(store, "gpt2").computed
    assert store.model_settings("claims", "gpt2")["recipe"]["family"] == "acme_gpt2"
    assert sys.modules["acme_family"].Family.batches > 0
    reference.assert_equal_rows(store, "gpt2", tmp_path, rows, reference.Text(tiny.checkpoint("gpt2"), 64))

    install()
    assert embed(store, "gpt2").computed == 0
    assert "acme_family" not in sys.modules

    install(version=2)
    with pytest.warns(FstoreWarning, match="revision 1 -> 2"):
        assert embed(store, "gpt2").computed == computed

    install(entry="")
    with pytest.raises(FstoreError, match=r"no model family 'acme_gpt2'.*Install the package"):
        embed(store, "gpt2")


def test_installing_a_family_changes_none_of_ours(store, install):
    embed(store, "gpt2")
    install()
    assert embed(store, "gpt2").computed == 0
    embed(store, "llama")
    assert store.model_settings("claims", "llama")["recipe"]["family"] == "decoder"

    install(entry="bert = acme:GPT2")
    with pytest.warns(FstoreWarning, match="already a model family 'bert'"):
        assert all_families()["bert"].module == "featurestore.models.families.bert"


@pytest.mark.parametrize(
    ("target", "message"),
    [("acme_missing:GPT2", "No module named"), ("acme:FamilySpec", "no FamilySpec"), ("acme:NO_TUPLE", "as a tuple")],
)
def test_a_broken_family_is_named_and_stops_no_other_model(install, target, message):
    install(entry=f"broken = {target}")
    with pytest.warns(FstoreWarning, match=message):
        assert "broken" not in all_families()
    with pytest.raises(FstoreError, match=f"'broken'.*{message}"):
        family_spec("broken")
