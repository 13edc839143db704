import pytest

from featurestore.models.prompts import truncation
from tests.engine import tiny


@pytest.mark.parametrize("name", ["llama", "tiny-llava"])
def test_the_end_of_a_huge_text_is_never_tokenized_and_changes_nothing(name, monkeypatch):
    model = tiny.opened(name, max_tokens=40)
    text = "the old river city " * 2_000
    with monkeypatch.context() as unbounded:
        unbounded.setattr(truncation, "CHARACTERS_PER_TOKEN", len(text))
        [whole] = model.prompts([[text]])

    lengths = []
    tokenize = type(model.tokenizer).__call__

    def recording(self, text, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return tokenize(self, text, **options)

    monkeypatch.setattr(type(model.tokenizer), "__call__", recording)
    [prompt] = model.prompts([[text]])
    assert prompt.truncated
    assert prompt.ids.tolist() == whole.ids.tolist()
    assert max(lengths) < len(text) / 10
