import pytest

from featurestore import presets
from featurestore.errors import InputError


def test_a_users_file_adds_to_the_built_in_presets_and_replaces_them(tmp_path):
    file = tmp_path / "presets.toml"
    file.write_text("[minilm]\nsource = './mine'\nimage = { size = { height = 8 } }", encoding="utf-8-sig")
    found = presets(file)
    assert found["minilm"].source == str(tmp_path / "mine")
    assert found["minilm"].image == {"size": {"height": 8}}
    assert found["smollm2"] == presets()["smollm2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mine = 'a/b'", "as a table"),
        ("[mine]\nabout = 'x'", "missing.*source"),
        ("[mine]\nsource = 'a/b'\nname = 'other'", "header"),
        ("[mine]\nsource = 'a/b'\nmax_token = 3", "Did you mean 'max_tokens'"),
        ("[mine]\nsource = 'a/b'\nmax_tokens = '3'", "max_tokens"),
        ("[mine]\nsource = 'a/b'\nimages_only = 'false'", "images_only"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_preset(tmp_path, text, message):
    (tmp_path / "presets.toml").write_text(text)
    with pytest.raises(InputError, match=rf"presets\.toml, \[mine\].*{message}"):
        presets(tmp_path / "presets.toml")
