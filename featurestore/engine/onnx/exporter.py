"""Making an export, and holding it to torch."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from featurestore.datasets import Cell
from featurestore.engine.onnx import gate, trials
from featurestore.engine.onnx.cache import Export, ExportCache
from featurestore.engine.onnx.graph.build import ExportSpec, explained, row_shape, write_graph
from featurestore.engine.onnx.plans import Plan
from featurestore.engine.onnx.rows import ORDINARY, Row, gate_rows, own_rows
from featurestore.engine.onnx.runner import Exported, OnnxRunner
from featurestore.engine.onnx.runtime import providers, trt
from featurestore.engine.onnx.standalone.steps import write_steps
from featurestore.engine.onnx.support import in_precision
from featurestore.engine.rows.windows import Vectors
from featurestore.engine.torch.backend import TorchBackend
from featurestore.engine.torch.runners import Runner
from featurestore.errors import InputError, ModelError
from featurestore.models.precision import native_precision
from featurestore.models.settings import ModelSettings
from featurestore.models.views import View
from featurestore.version import __version__

log = logging.getLogger(__name__)

# How many of the user's rows the gate takes.
TEXTS = 64
IMAGES = 16


@dataclass
class Exporter:
    """One model, under one plan, on one device."""

    settings: ModelSettings
    plan: Plan
    device: torch.device
    trust_remote_code: bool = False

    def export(self, spec: ExportSpec, cells: Sequence[Sequence[Cell]], reuse: bool = False) -> Export:
        """Build, check and cache an export. With `reuse`, one that another process made meanwhile will do."""
        hardware = providers.hardware(self.plan.provider, self.device)
        cache = ExportCache(self.settings.recipe, spec.tower, self.plan.provider, hardware)
        with cache.draft() as folder:
            if reuse and (found := cache.find(spec.views)):
                return found
            log.info(
                "Exporting %s's %s tower in %s, for %s.", self.settings.name, spec.tower, self.plan.precision, hardware
            )
            self.build(spec, folder)
            return cache.keep(self._tried(spec, cells, folder, hardware))

    def build(self, spec: ExportSpec, folder: Path) -> None:
        """Write the graph, or TensorRT's engine, into a folder."""
        limit = self.settings.recipe.max_tokens
        if spec.tower == "text" and self.plan.length.max < limit:
            raise InputError(
                f"The plan takes {self.plan.length.max:,} tokens, but {self.settings.name}'s rows may have {limit:,}. "
                "Raise the plan's length, or lower --max-tokens."
            )
        precision = "fp16" if self.plan.precision == "fp16" else "fp32"
        model = in_precision(self.settings, precision).open(self.trust_remote_code)
        shape = row_shape(model, spec.tower)
        graph = write_graph(model, spec, self.plan, self.settings.traits.towers[spec.tower].width, folder)
        if self.plan.provider == "tensorrt":
            [row] = trials.prompts_of(model, gate_rows(spec.tower, [], limit)[ORDINARY][:1])
            shapes = list(trt.profiles(self.plan, shape, row.tokens if shape[0] else limit))
            log.info("Building the TensorRT engine, which can take minutes.")
            with torch.cuda.device(self.device):
                trt.build_engine(graph, self.plan, shapes)
            for file in folder.glob(f"{graph.name}*"):
                file.unlink()  # the engine has its own copy of the weights

    def _tried(self, spec: ExportSpec, cells: Sequence[Sequence[Cell]], folder: Path, hardware: str) -> Export:
        own = own_rows(spec.tower, cells, TEXTS if spec.tower == "text" else IMAGES)
        groups = gate_rows(spec.tower, own, self.settings.recipe.max_tokens)
        views = list(map(View.parse, spec.views))
        wanted, may_pad = self._reference(groups, views)
        # Torch's int8 is another recipe, so an int8 export is timed against what torch runs by default.
        rival = native_precision(str(self.device)) if self.plan.precision == "int8" else self.plan.precision
        torch_rate = trials.rows_per_second(self._torch(rival), groups[ORDINARY], views)
        _release()

        failure = f"The export of {self.settings.name}'s {spec.tower} tower fails the parity gate"
        with explained(failure):
            model = self.settings.open(self.trust_remote_code)
            runner = OnnxRunner(model, {spec.tower: Exported(folder, self.plan, may_pad)}, self.device)
            verdict = gate.judge(
                self.plan.precision, dict(trials.cases(runner, groups, wanted, views)), wanted[ORDINARY]
            )
        if not verdict.passed:
            fix = "Check the graph against the model" if self.plan.precision == "fp32" else "Try --precision fp32"
            raise ModelError(f"{failure}: {verdict}.\nIt was not kept. {fix}, or use --backend torch.")
        export = Export(
            folder=folder,
            tower=spec.tower,
            views=spec.views,
            plan=self.plan,
            exporter=str(spec.source),
            hardware=hardware,
            may_pad=may_pad,
            gate=asdict(verdict) | {"own_rows": len(own)},
            rows_per_second=trials.rows_per_second(runner, groups[ORDINARY], views),
            torch_rows_per_second=torch_rate,
            torch_precision=rival,
            timed_by=__version__,
        )
        if self.plan.provider == "cpu":
            try:
                write_steps(export, model, list(map(tuple, cells[:TEXTS])), runner.sessions[spec.tower].inputs)
            except Exception as error:  # a processor may refuse the awkward rows in any way, and the export is sound
                log.debug("The export needs transformers to prepare its rows. %s", error)
        return export

    def _reference(self, groups: Mapping[str, Sequence[Row]], views: list[View]) -> tuple[dict[str, Vectors], bool]:
        runner = self._torch("fp32")
        vectors = {group: trials.vectors_of(runner, rows, views) for group, rows in groups.items()}
        return vectors, getattr(runner.model, "may_pad", True)

    def _torch(self, precision: str) -> Runner:
        _release()
        model = in_precision(self.settings, precision).open(self.trust_remote_code)
        return TorchBackend(model, self.device, self.settings.traits).fastest()


def _release() -> None:
    """Give back the memory of a model that is no longer held, since the next library can't use torch's."""
    gc.collect()
    torch.cuda.empty_cache()
