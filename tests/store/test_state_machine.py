"""The store against plain dictionaries, through any sequence of steps."""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from featurestore.errors import InputError, NotFoundError, StaleError, StorageError
from featurestore.store import Key
from tests.expected import may_warn
from tests.store.fakes import add_rows, assert_tokens, embed, vectors
from tests.store.files import failing

MODELS = st.sampled_from("mn")
VIEWS = ("mean", "tokens")
RECIPES = st.sampled_from("ab")
TEXTS = st.sampled_from(["one", "two", "three"])
LABELS = st.sampled_from(["yes", "no"])


class Machine(RuleBasedStateMachine):
    def __init__(self, store, folder):
        super().__init__()
        self.store = store
        self.folder = folder
        self.table = {}  # id -> (text, label)
        self.versions = {"m": [], "n": []}  # model -> (path, recipe, texts by id), oldest first
        self.tags = {}  # name -> (table, model -> version)

    def texts(self):
        return [(name, text) for name, (text, _) in self.table.items()]

    def current(self, model):
        versions = self.versions[model][::-1]
        return next((version for version in versions if version[1:] == (versions[0][1], self.texts())), None)

    def is_tagged(self, version):
        return any(version in versions.values() for _, versions in self.tags.values())

    def save(self):
        rows = [
            {"id": name, "split": "train", "claim": text, "label": label} for name, (text, label) in self.table.items()
        ]
        add_rows(self.store, rows, self.folder)

    def note_publish(self, model, recipe):
        latest = self.store.latest(Key("news", model, "claim", "train"))
        if latest and latest.path not in [version[0] for version in self.versions[model]]:
            self.versions[model].append((latest.path, recipe, self.texts()))

    @initialize()
    def start(self):
        self.add("one", "yes")
        self.materialize("m", "a")

    @rule(text=TEXTS, label=LABELS)
    def add(self, text, label):
        self.table[f"r{len(self.table)}"] = text, label
        self.save()

    @rule(row=st.integers(0, 3), text=TEXTS, label=LABELS)
    def edit(self, row, text, label):
        self.table[f"r{row % len(self.table)}"] = text, label
        self.save()

    @rule(model=MODELS, recipe=RECIPES)
    def materialize(self, model, recipe):
        every = [version for versions in self.versions.values() for version in versions]
        known = {text for _, made_with, texts in every if made_with == recipe for _, text in texts}
        assert known.isdisjoint(embed(self.store, model, recipe, VIEWS))
        self.note_publish(model, recipe)
        assert self.current(model)[1] == recipe

    @rule(model=MODELS, recipe=RECIPES, at=st.integers(0, 26))
    def crash(self, model, recipe, at):
        with failing(self.store, at, "crash"), suppress(StorageError):
            embed(self.store, model, recipe, VIEWS)
        self.note_publish(model, recipe)

    @rule()
    def tag(self):
        self.store.tag(name := f"t{len(self.tags)}")
        self.tags[name] = dict(self.table), {model: self.current(model) for model in self.versions}

    @rule(model=MODELS)
    def rm(self, model):
        if not self.versions[model] or any(map(self.is_tagged, self.versions[model])):
            with pytest.raises(InputError if self.versions[model] else NotFoundError):
                self.store.rm(f"{model}:claim")
        else:
            self.store.rm(f"{model}:claim")
            self.versions[model] = []

    @rule(parts=st.booleans())
    def gc(self, parts):
        self.store.gc(parts=parts)
        for model, versions in self.versions.items():
            self.versions[model] = [
                v for v in versions if v in (versions[-1], self.current(model)) or self.is_tagged(v)
            ]
        paths = [version[0] for versions in self.versions.values() for version in versions]
        assert sorted(event.path for event in self.store.log(split="train")) == sorted(paths)

    @invariant()
    def read(self):
        for model, versions in self.versions.items():
            self.check(f"{model}:claim", self.table, self.current(model), StaleError if versions else NotFoundError)
            for name, (table, pinned) in self.tags.items():
                self.check(f"{model}:claim@{name}", table, pinned[model], NotFoundError)

    def check(self, feature, table, version, refusal):
        if version is None:
            with pytest.raises(refusal):
                self.store.read(feature)
            return
        read = self.store.read(feature)
        (texts, labels) = zip(*table.values(), strict=True)
        assert (read.version.path, read.ids.tolist(), tuple(read.labels)) == (version[0], list(table), labels)
        assert read.vectors.tolist() == vectors(texts, version[1]).tolist()
        assert_tokens(self.store.read(feature.replace(":claim", ":claim:tokens")), texts, version[1])


@may_warn("and not in the tag")
@pytest.mark.slow
def test_the_store_agrees_with_dictionaries(new_store, tmp_path, long_ago):
    quick = settings(max_examples=6, stateful_step_count=12, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: Machine(new_store(), tmp_path), settings=quick)
