"""The contenders of `cpu_peers`. Libraries are imported late, in processes that have their limits set."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.processes import is_limited_to_avx2
from featurestore.util.host import usable_cores

FOLDER = Path(__file__).parents[1] / "build" / "cpu-peers"
TORCH = "fstore, torch"
SENTENCES = "sentence-transformers"
PRECISIONS = ("fp32", "bf16", "int8", "nf4")
MODELS = {"queries": "minilm", "paragraphs": "minilm", "evidence": "smollm2", "photos": "siglip-base"}
DECODER = "smollm2"
BATCH_SIZES = {"queries": (16, 64), "paragraphs": (1, 4), "evidence": (4, 16), "photos": (1, 2)}
SENTENCE_BATCH_SIZES = {"queries": (32, 64), "paragraphs": (4, 16)}  # it runs one batch on all cores
PRODUCT_WIDTH = 1024
REPEATS = 3
CALIBRATION_ROWS = 32  # of each kind


class Work(NamedTuple):
    kind: str
    rows: list

    @property
    def model(self) -> str:
        return MODELS[self.kind]


class Result(NamedTuple):
    kind: str
    name: str
    precision: str
    setting: str
    seconds: float
    vectors: np.ndarray

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("fstore")


def write_photos(folder: Path, count: int) -> list[Path]:
    from PIL import Image

    rng = np.random.default_rng(0)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((640, 480)).save(path)
    return paths


def timed(task: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    outcome = task()
    return time.perf_counter() - started, outcome


def raced(work: Work, name: str, precision: str, settings: dict[str, Callable[[list], np.ndarray]]) -> Result:
    """Try each setting on a quarter of the rows, which also warms it up, and give the best its fastest time on all."""
    print(f"{work.kind}: {name}, {precision}", file=sys.stderr, flush=True)
    trials = {}
    for setting, embed in settings.items():
        embed(work.rows[:2])
        trials[setting], _ = timed(partial(embed, work.rows[::4]))
    best = min(trials, key=trials.get)
    runs = [timed(partial(settings[best], work.rows)) for _ in range(REPEATS)]
    return Result(work.kind, name, precision, best, *min(runs, key=lambda run: run[0]))


def product_rate() -> float:
    """The best rate of a float32 matrix product in oneDNN or NumPy's BLAS, in operations a second."""
    import torch

    from featurestore.util.runtimes.torch_compat import onednn_linear, onednn_weight

    left = torch.randn(2 * PRODUCT_WIDTH, PRODUCT_WIDTH)
    right = torch.randn(PRODUCT_WIDTH, PRODUCT_WIDTH)
    products = [partial(onednn_linear, left, onednn_weight(right)), partial(np.matmul, left.numpy(), right.numpy())]
    return 2 * left.numel() * PRODUCT_WIDTH / min(timed(product)[0] for product in products for _ in range(12))


def run_fstore(works: list[Work], with_exports: bool) -> tuple[float, dict[str, float], list[Result]]:
    """The matrix-product rate, each work's operations, and fstore's results."""
    import featurestore
    from featurestore.models.precision import native_precision

    rate = product_rate()
    runs = [(TORCH, "torch", precision) for precision in dict.fromkeys(["fp32", native_precision("cpu"), "int8"])]
    exports = [("fstore, ONNX", "onnx", "fp32"), ("fstore, ONNX", "onnx", "int8")] if with_exports else []
    results = []
    operations = {}
    for model in dict.fromkeys(work.model for work in works):
        own = [work for work in works if work.model == model]
        for name, backend, precision in runs + ([(TORCH, "torch", "nf4")] if model == DECODER else exports):
            encoder = featurestore.Encoder(model, view="mean", precision=precision, backend=backend, device="cpu")
            results += [raced(work, name, precision, {"": encoder.encode}) for work in own]
        operations |= {work.kind: Inputs(model).operations(work.rows) for work in own}
    return rate, operations, results


def run_peers(works: list[Work]) -> list[Result]:
    results = []
    for model in dict.fromkeys(work.model for work in works):
        inputs = Inputs(model)
        # CTranslate2 has no image encoder of this kind, and gives a decoder's logits only.
        peers = [sentence_peers, openvino_peers, ctranslate2_peers] if model == "minilm" else [openvino_peers]
        for name, precision, embed in (contender for peer in peers for contender in peer(inputs, works)):
            for work in (work for work in works if work.model == model):
                sizes = (SENTENCE_BATCH_SIZES if name == SENTENCES else BATCH_SIZES)[work.kind]
                settings = {f"batches of {size}": partial(embed, size=size) for size in sizes}
                results.append(raced(work, name, precision, settings))
    return results


class Inputs:
    """A preset's files and preprocessing. Texts go in batches sorted by their tokens, and are cut where fstore cuts."""

    def __init__(self, model: str) -> None:
        import transformers

        from featurestore.models.presets import presets
        from featurestore.models.settings import ModelOptions, resolve_settings

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        settings = resolve_settings(model, presets()[model], None, ModelOptions(precision="fp32"))
        self.model = model
        self.folder = str(settings.checkpoint().folder)
        self.max_tokens = settings.recipe.max_tokens
        self.is_visual = "image" in settings.traits.towers
        config = transformers.AutoConfig.from_pretrained(self.folder)
        self.config = config.vision_config if self.is_visual else config
        loader = transformers.AutoImageProcessor if self.is_visual else transformers.AutoTokenizer
        self.processor = loader.from_pretrained(self.folder)

    def operations(self, rows: list) -> float:
        """The multiplications and additions in the layers' matrix products, with no padding."""
        config = self.config
        if self.is_visual:
            lengths = np.full(len(rows), (config.image_size // config.patch_size) ** 2)
        else:
            lengths = np.array([len(ids) for ids in self._ids(rows)])
        if self.model == DECODER:  # with shared keys, a gate, and half the pairs of tokens
            keys = config.num_key_value_heads * config.head_dim
            columns = 2 * config.hidden_size + 2 * keys + 3 * config.intermediate_size + lengths
        else:
            columns = 4 * config.hidden_size + 2 * config.intermediate_size + 2 * lengths
        for_each_token = 2 * config.hidden_size * columns
        return float(config.num_hidden_layers * (lengths * for_each_token).sum())

    def embed(self, run: Callable[[list], np.ndarray], rows: list, size: int) -> np.ndarray:
        """Run batches of token ids, or of photos, on a thread for each core."""
        items = rows if self.is_visual else self._ids(rows)
        order = np.arange(len(rows)) if self.is_visual else np.argsort([-len(ids) for ids in items], kind="stable")
        batches = [[items[index] for index in order[at : at + size]] for at in range(0, len(rows), size)]
        with ThreadPoolExecutor(usable_cores()) as streams:
            return np.concatenate(list(streams.map(run, batches)))[np.argsort(order)]

    def arrays(self, batch: list) -> list[np.ndarray]:
        """A batch's pixels; or its padded ids and their mask."""
        if self.is_visual:
            from PIL import Image

            return [
                self.processor([Image.open(path).convert("RGB") for path in batch], return_tensors="np").pixel_values
            ]
        mask = np.arange(max(map(len, batch))) < np.array([len(ids) for ids in batch])[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(batch)
        return [ids, mask.astype(np.int64)]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.processor(texts, truncation=True, max_length=self.max_tokens)["input_ids"]


Contenders = Iterator[tuple[str, str, Callable[..., np.ndarray]]]


def mean_states(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
    return np.einsum("rt,rtw->rw", weights, states)


def sentence_peers(inputs: Inputs, works: list[Work]) -> Contenders:
    from sentence_transformers import SentenceTransformer

    pipeline = SentenceTransformer(inputs.folder, device="cpu")
    yield SENTENCES, "fp32", lambda rows, size: pipeline.encode(rows, batch_size=size, show_progress_bar=False)


def openvino_peers(inputs: Inputs, works: list[Work]) -> Contenders:
    """With a stream for each core. Left alone, OpenVINO computes in bf16 where the processor has it."""
    import openvino

    from featurestore.models.precision import native_precision

    sample = [row for work in works if work.model == inputs.model for row in work.rows[:CALIBRATION_ROWS]]
    native = native_precision("cpu")
    runs = [("OpenVINO", "fp32", "fp32"), ("OpenVINO", native, native), ("OpenVINO", "int8", native)]
    if inputs.model == DECODER:  # its weights are compressed, and either type may suit them better
        runs += [("OpenVINO", "nf4", native)]
        runs += [("OpenVINO, over fp32", precision, "fp32") for precision in ("int8", "nf4") if native != "fp32"]
    for name, precision, computed in dict.fromkeys(runs):
        options = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": usable_cores()}
        options["INFERENCE_PRECISION_HINT"] = "f32" if computed == "fp32" else computed
        if is_limited_to_avx2():  # it needs VNNI for this, and would try it despite the limit
            options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        file = openvino_file(inputs, "fp32" if precision == native else precision, sample)
        compiled = openvino.Core().compile_model(file, "CPU", options)
        idle = [compiled.create_infer_request() for _ in range(usable_cores())]
        yield name, precision, partial(inputs.embed, partial(_infer, inputs, idle))


def _infer(inputs: Inputs, idle: list, batch: list) -> np.ndarray:
    arrays = inputs.arrays(batch)
    request = idle.pop()
    states = request.infer(arrays, share_inputs=True, share_outputs=True)[0]
    vectors = states.mean(1) if inputs.is_visual else mean_states(states, arrays[1])
    idle.append(request)
    return vectors


def openvino_file(inputs: Inputs, precision: str, sample: list) -> Path:
    """The converted model. An encoder's int8 is NNCF's static one, calibrated on some rows of the first run."""
    import openvino

    path = FOLDER / f"{inputs.model}-{precision}.xml"
    if not path.exists():
        examples = []

        def keep(batch: list) -> np.ndarray:
            examples.append(inputs.arrays(batch))
            return np.zeros(len(batch))

        inputs.embed(keep, sample, size=2)
        if precision == "fp32":
            graph = _traced(inputs, examples[0])
        else:
            import nncf

            plain = openvino.Core().read_model(openvino_file(inputs, "fp32", sample))
            if inputs.model != DECODER:
                graph = nncf.quantize(plain, nncf.Dataset(examples), model_type=nncf.ModelType.TRANSFORMER)
            elif precision == "int8":  # activations are then quantized as they come
                graph = nncf.compress_weights(plain, mode=nncf.CompressWeightsMode.INT8_ASYM)
            else:
                graph = nncf.compress_weights(plain, mode=nncf.CompressWeightsMode.NF4, group_size=64)
        openvino.save_model(graph, path, compress_to_fp16=False)
    return path


def _traced(inputs: Inputs, example: list[np.ndarray]) -> Any:
    import openvino
    import torch
    import transformers

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            network = transformers.AutoModel.from_pretrained(inputs.folder, dtype=torch.float32)
            self.network = network.vision_model if inputs.is_visual else network

        def forward(self, first: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
            # A mask of four axes is taken as it is, so that no branch on its values is traced.
            options = {} if mask is None else {"attention_mask": (1.0 - mask[:, None, None, :]) * -1e4}
            if inputs.model == DECODER:
                places = torch.arange(first.shape[1])
                options["attention_mask"] = options["attention_mask"] + (places > places[:, None]) * -1e4
                options["use_cache"] = False
            return self.network(first, **options).last_hidden_state

    shapes = [[-1, *example[0].shape[1:]]] if inputs.is_visual else [[-1, -1], [-1, -1]]
    return openvino.convert_model(States().eval(), example_input=tuple(map(torch.from_numpy, example)), input=shapes)


def ctranslate2_peers(inputs: Inputs, works: list[Work]) -> Contenders:
    """With a worker for each core."""
    import ctranslate2

    folder = FOLDER / f"{inputs.model}-ctranslate2"
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(inputs.folder).convert(str(folder), force=True)

    def forward(encoder: Any, batch: list) -> np.ndarray:
        return mean_states(np.asarray(encoder.forward_batch(batch).last_hidden_state), inputs.arrays(batch)[1])

    for precision, kind in {"fp32": "float32", "int8": "int8"}.items():
        encoder = ctranslate2.Encoder(str(folder), compute_type=kind, inter_threads=usable_cores(), intra_threads=1)
        yield "CTranslate2", precision, partial(inputs.embed, partial(forward, encoder))
