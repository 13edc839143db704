"""Writing a run's classifier and models into a package's folder."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.engine.naming import Folders, with_current_folders
from featurestore.engine.onnx.plans import INT8_SCHEME
from featurestore.engine.resident import Content
from featurestore.errors import ModelError, warn
from featurestore.evaluation.runs.arrays import pack
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saved_classifier import SavedClassifier
from featurestore.models.recipe import SCHEMES
from featurestore.models.settings import ModelSettings
from featurestore.serving.models.needs import Needs
from featurestore.serving.packages.manifest import CLASSIFIER, ENCODERS, Manifest, PackagedEncoder
from featurestore.serving.rows import WINDOW, table_rows
from featurestore.version import __version__

log = logging.getLogger(__name__)

# What a package keeps of a run's record. The rest can quote the table's cells, or this machine's paths.
FACTS = (
    *("kind", "classifier", "task", "classes", "thresholds", "features", "settings", "target_column"),
    *("created", "setup", "dataset", "dataset_version", "score", "scores", "interval", "n_train", "n_test"),
)


@dataclass
class Writer:
    """Each of `classifier` and `question` writes one kind of run, and gives its manifest, yet to be sealed."""

    run: Run
    folder: Path
    precision: str | None
    copy_weights: bool
    weights: Folders
    trust_remote_code: bool

    def classifier(self) -> Manifest:
        restored = SavedClassifier(self.run.store, self.run, device="cpu").restored
        needs = Needs.of(self.run.store, self.run, restored.columns, self.weights)
        (self.folder / CLASSIFIER).write_bytes(pack(restored.arrays))
        encoders = {name: self._encoder(name, needs) for name in needs.settings}
        return Manifest(
            fstore=__version__, run=self._facts(), columns=needs.columns, features=needs.features, encoders=encoders
        )

    def question(self) -> Manifest:
        from featurestore.serving.models.generative import question_columns

        details = self.run.details
        settings = with_current_folders(self.run.store, ModelSettings.from_json(details["model"]), self.weights)
        encoders = {settings.name: self._for_engine(settings.name, settings, {}, "The run asks a generative model")}
        facts = self._facts() | {"details": {name: details[name] for name in ("question", "new_tokens", "max_words")}}
        return Manifest(
            fstore=__version__, run=facts, columns=question_columns(details), features=[], encoders=encoders
        )

    def _facts(self) -> dict[str, Any]:
        run = self.run
        id_column = run.store.dataset(run.dataset, run.dataset_version).roles.id
        own = {"id": run.id, "options": {"seed": run.options.get("seed", 0)}, "id_column": id_column}
        return own | {name: getattr(run, name) for name in FACTS}

    def _encoder(self, name: str, needs: Needs) -> PackagedEncoder:
        """Write an encoder as graphs, or else for the engine."""
        from featurestore.serving.packages.graphs import write_graphs

        settings = needs.settings[name]
        views = needs.views[name]
        recipe = settings.recipe
        if not self.precision and recipe.quantization in SCHEMES.values():
            reason = f"The run was fitted on {recipe.precision} vectors, which only the engine computes"
            return self._for_engine(name, settings, views, reason)
        precision = self.precision or ("int8" if recipe.quantization == INT8_SCHEME else "fp32")
        folder = self.folder / ENCODERS / name
        try:
            graphs = write_graphs(
                settings, views, self._contents(name, needs), precision, folder, self.trust_remote_code
            )
        except ModelError as error:
            shutil.rmtree(folder, ignore_errors=True)
            first_line = str(error).replace(settings.source, name).partition("\n")[0]
            return self._for_engine(name, settings, views, first_line.partition(". ")[0].rstrip("."))
        return PackagedEncoder(recipe.to_json(), views, graphs)

    def _for_engine(self, name: str, settings: ModelSettings, views: dict[str, list[str]], why: str) -> PackagedEncoder:
        from featurestore.serving.packages.weights import packaged_settings

        copy = self.copy_weights or settings.checkpoint().is_local  # a folder has no revision to name
        if copy:
            log.info("%s. So the package runs %s on torch, from a copy of its files.", why, name)
        else:
            warn(
                f"{why}. So the package runs {name} on torch, and needs {settings.recipe.weights} from the hub or its "
                "cache. To put those files inside it, give --copy-weights."
            )
        packaged = packaged_settings(settings, self.folder / ENCODERS / name, copy)
        return PackagedEncoder(settings.recipe.to_json(), views, {}, packaged.to_json(), copy, why)

    def _contents(self, name: str, needs: Needs) -> dict[str, list[Content]]:
        """Some of the test rows' contents, for each of an encoder's towers."""
        table = self.run.store.dataset(self.run.dataset, self.run.dataset_version)
        split = self.run.test_split
        positions = np.sort(np.random.default_rng(0).permutation(table.size(split))[:WINDOW])
        rows = next(table_rows(table, needs.columns, split, positions))
        contents: dict[str, list[Content]] = {tower: [] for tower in needs.views[name]}
        for feature in needs.features:
            if feature.encoder == name:
                contents[feature.tower] += filter(None, map(feature.content, rows))
        return contents
