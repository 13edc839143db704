"""Each precision's closeness to float32 and its effect on macro-F1, on real weights."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate

import featurestore
from featurestore.devices import choose_device
from featurestore.models.precision import obstacle
from featurestore.models.recipe import PRECISIONS

FEATURES = ["smollm2:claim", "siglip-base:claim_image", "smolvlm:mm_claim"]


def centred_cosine(got: np.ndarray, want: np.ndarray) -> float:
    got, want = got - want.mean(0), want - want.mean(0)
    return float(np.mean((got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)))


def simulated_product(rows, weight, row_scales, weight_scales, out_dtype, use_fast_accum):
    """The same 8-bit codes, multiplied in bf16, which holds each of them exactly."""
    return (rows.bfloat16() @ weight.bfloat16() * row_scales * weight_scales).to(out_dtype)


def embed(store: featurestore.Store, feature: str, precision: str) -> str:
    model, _, name = feature.partition(":")
    with ExitStack() as simulation:
        if precision == "fp8" and obstacle(precision, choose_device()):
            simulation.enter_context(patch("featurestore.models.loading.obstacle", return_value=None))
            simulation.enter_context(patch.object(torch, "_scaled_mm", simulated_product))
        featurestore.materialize(
            store, model, inputs=name, precision=precision, name=f"{model}-{precision}", backend="torch"
        )
    return f"{model}-{precision}:{name}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a labelled table with claim and claim_image columns")
    parser.add_argument("--features", nargs="+", default=FEATURES)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS[1:], default=PRECISIONS[1:])
    parser.add_argument("--sample", type=int)
    options, lines = parser.parse_args(argv), []
    precisions = ["fp32", *options.precisions]
    with tempfile.TemporaryDirectory() as folder:
        store = featurestore.open(folder)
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
