"""The whole job on generated data, in a store of its own."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurestore.engine.materialize import materialize
from featurestore.errors import InputError
from featurestore.evaluation.api import probe
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location, Run
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.workflows.shapes import TABLE, write_shapes

log = logging.getLogger(__name__)

DATASET = "demo-shapes"
INPUTS = {"smolvlm": "mm_claim", "smollm2": "claim", "siglip-base": "claim_image"}
SETUPS = {
    "text alone": "smollm2:claim",
    "image alone": "siglip-base:claim_image",
    "intrinsic fusion": "smolvlm:mm_claim",
    "extrinsic fusion": "smollm2:claim+siglip-base:claim_image",
}


@dataclass(frozen=True)
class Demo:
    """What the demo made.

    Attributes:
        table: The generated CSV file.
        store: The store's location.
        evaluation: The four runs, ranked.
    """

    table: Path
    store: str
    evaluation: Evaluation

    @property
    def runs(self) -> dict[str, Run]:
        """The runs, by what the classifier saw."""
        by_setup = {run.setup: run for run in self.evaluation}
        return {seen: by_setup[setup] for seen, setup in SETUPS.items()}

    def to_json(self) -> dict[str, Any]:
        return {"table": self.table, "store": self.store, "dataset": DATASET, "runs": self.evaluation}


@public
def demo(
    folder: str | os.PathLike[str] = "fstore-demo", *, store: Location | None = None, device: str | None = None
) -> Demo:
    """Generate pictures and claims, embed them with three small models, and probe four setups.

    Args:
        folder: Where the data goes.
        store: An empty store to use. By default it is `store` in that folder.
        device: "cpu", "mps", "cuda" or "cuda:N". By default it is the best here.

    Returns:
        The table, the store and the runs.

    Example:
        ```python
        print(featurestore.demo("fstore-demo").evaluation)
        ```
    """
    table = Path(folder) / TABLE
    store = open_store(Path(folder) / "store" if store is None else store)
    if store.datasets() and DATASET not in store.datasets():
        raise InputError(f"{store.location} holds your own datasets, and the demo keeps out. Give it an empty --store.")
    if not table.exists():
        write_shapes(folder)
    dataset = store.add_dataset(DATASET, table).dataset
    rows = sum(map(dataset.size, dataset.splits))
    log.info("%s has %d claims about pictures of shapes. Each model is downloaded on first use.", table, rows)
    for model, input in INPUTS.items():
        done = materialize(store, model, dataset=DATASET, inputs=input, device=device)
        log.info("%s:%s: %d computed, %d reused.", model, input, done.computed, done.reused)
    # Whether two colours agree is no sum of a text's part and a picture's, so a linear classifier would miss it.
    evaluation = probe(store, *SETUPS.values(), dataset=DATASET, device=device, reuse=True)
    return Demo(table, store.location, evaluation)
