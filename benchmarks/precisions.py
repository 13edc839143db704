"""Each precision's closeness to float32 and its effect on macro-F1, on real weights."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from tabulate import tabulate

import featurestore
from featurestore.models.precision import obstacle
from featurestore.models.quantization import row_scaled
from featurestore.models.recipe import PRECISIONS
from featurestore.util.runtimes.devices import choose_device
from tests.engine.tables import centred_cosine

FEATURES = ["smollm2:claim", "siglip-base:claim_image", "smolvlm:mm_claim"]


def simulated_product(rows, weight, row_scales, weight_scales, dtype):
    """The same 8-bit codes, multiplied in bf16, which holds each of them exactly."""
    return (rows.bfloat16() @ weight.bfloat16() * row_scales * weight_scales).to(dtype)


def embed(store: featurestore.Store, feature: str, precision: str) -> str:
    model, _, name = feature.partition(":")
    with ExitStack() as simulation:
        if precision == "fp8" and obstacle(precision, choose_device()):
            simulation.enter_context(patch("featurestore.models.networks.loading.obstacle", return_value=None))
            simulation.enter_context(patch.object(row_scaled, "fp8_product", simulated_product))
        featurestore.materialize(
            store, model, inputs=name, precision=precision, name=f"{model}-{precision}", backend="torch"
        )
    return f"{model}-{precision}:{name}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a labelled table with claim and claim_image columns")
    parser.add_argument("--features", nargs="+", default=FEATURES)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS[1:], default=["bf16", "fp8", "int8", "nf4"])
    parser.add_argument("--store", help="keep the vectors here, so that a stopped run resumes")
    parser.add_argument("--sample", type=int)
    options = parser.parse_args(argv)
    lines = []
    precisions = ["fp32", *options.precisions]
    with tempfile.TemporaryDirectory() as folder:
        store = featurestore.open(options.store or folder)
        store.add_dataset("table", options.table, sample=options.sample)
        for feature in options.features:
            stored = [embed(store, feature, precision) for precision in precisions]
            vectors = [store.read(name).vectors for name in stored]
            lines.append(
                [f"`{feature}`", "centred cosine", *(f"{centred_cosine(each, vectors[0]):.4f}" for each in vectors)]
            )
            lines.append(
                ["", "macro-F1", *(f"{featurestore.logistic(store, name)[0].macro_f1:.3f}" for name in stored)]
            )
    print(tabulate(lines, ["Feature", "", *precisions], "github", disable_numparse=True))
    if "fp8" in precisions and obstacle("fp8", choose_device()):
        print("\nThis device has no FP8 product, so it was simulated on the same codes and scales.")


if __name__ == "__main__":
    main()
