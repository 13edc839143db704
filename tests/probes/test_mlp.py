import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.grid import PlainMlp, as_tensors, simulated, train_plain
from featurestore.errors import InputError
from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.grid import Point, points, read_grid
from featurestore.probes.mlp import search as neural
from featurestore.probes.mlp.search import MlpProbe
from featurestore.probes.mlp.training import ProbeBatch, Trainer, pace
from featurestore.probes.mlp.wide import WideMlp, middle_width

CPU = torch.device("cpu")
SMALL = {"lr": [1e-4, 1e-3, 1e-2], "batch_size": [16, 32], "hidden": [16, 32], "dropout": [0.1, 0.4]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("widths", [(12,), (12, 7, 9)])
@pytest.mark.slow
def test_each_probe_of_a_wide_model_follows_plain_torch(widths, device):
    task, device = simulated(100, widths, seed=3), torch.device(device)
    grid = {hidden: [Point(lr, 16, hidden, 0.0) for lr in (1e-3, 1e-2, 3e-2)] for hidden in (32, 48)}
    networks = [WideMlp(same, widths, 3, task.seed, device) for same in grid.values()]
    batch = ProbeBatch(Trainer(task, 12, 5, device), networks)
    batch.advance(12)
    trials = batch.trials.values()
    assert len({trial.epochs for trial in trials}) > 1  # some were dropped while others went on
    for trial in trials:
        score, losses, weights = train_plain(task, as_tensors(task, device), trial.point, 12)
        assert trial.curves["val_loss"] == pytest.approx(losses, rel=1e-3)
        assert trial.val_score == pytest.approx(score)
        torch.testing.assert_close(trial.weights, dict(weights), atol=2e-4, rtol=1e-3)


def test_with_dropout_a_step_equals_autograds():
    vectors, labels, _, _ = as_tensors(simulated(40, (6, 5)), CPU)
    wide = WideMlp([Point(1e-2, 40, 16, 0.1), Point(1e-2, 40, 16, 0.4)], (6, 5), 3, 0, CPU)
    plain, noise = PlainMlp((6, 5), 16, 0.0, 3), torch.Generator().set_state(wide.random.get_state())
    plain.load_state_dict(wide.weights_of(1))
    plain.dropout.forward = lambda units: units * (torch.rand(units.T.shape, generator=noise).T >= 0.4) / 0.6
    (loss := torch.nn.functional.cross_entropy(plain(vectors), labels)).backward()
    assert wide.step(vectors, torch.eye(3)[labels].T / 40, 1.0)[1].item() == pytest.approx(loss.item())
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(wide.means[name][1], 0.1 * weight.grad)


@pytest.mark.parametrize("steps", [20, 137, 7300])
def test_the_schedule_equals_transformers(steps):
    from transformers.optimization import get_cosine_schedule_with_warmup

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (expected,) = get_cosine_schedule_with_warmup(optimizer, math.ceil(steps / 20), steps).lr_lambdas
    assert [pace(step, steps) for step in range(steps)] == pytest.approx([expected(step) for step in range(steps)])


def test_the_papers_shapes():
    assert len(points(read_grid(True))) == 180
    assert len(points(read_grid({"lr": list(torch.logspace(-3, -1, 3).double().numpy())}))) == 3
    assert [middle_width(256, features) for features in (1, 2, 4)] == [32, 64, 128]


@pytest.mark.parametrize("room", [0, 200, 10_000])
@pytest.mark.slow
def test_a_probe_does_not_depend_on_its_company_or_on_halving(monkeypatch, room):
    task = simulated(80, (10, 6))
    full = MlpProbe(SMALL, False, 10, 5, "cpu").fit(task)
    alone = MlpProbe({name: [value] for name, value in full.settings.items()}, False, 10, 5, "cpu").fit(task)
    np.testing.assert_allclose(alone.probabilities(task.val.vectors), full.probabilities(task.val.vectors), atol=1e-4)
    assert full.val_score == max(each["val_macro_f1"] for each in full.candidates)

    monkeypatch.setattr(neural, "CPU_WEIGHTS", 16 * 50)
    monkeypatch.setattr(MlpProbe, "room_to_pause", lambda self, task: room)
    halved = MlpProbe(SMALL, True, 10, 5, "cpu").fit(task)
    pairs = [
        (ours, theirs) for ours, theirs in zip(halved.candidates, full.candidates, strict=True) if not ours["pruned"]
    ]
    assert 0 < len(pairs) < len(full.candidates) / 2
    assert [ours["val_loss"] for ours, _ in pairs] == pytest.approx(
        [theirs["val_loss"] for _, theirs in pairs], rel=1e-3
    )


def test_saved_weights_predict_what_plain_torch_does():
    task = simulated(60, (5, 9))
    fitted, plain = MlpProbe({}, False, 2, 5, "cpu").fit(task), PlainMlp((5, 9), 256, 0.0, 3)
    plain.load_state_dict({name: torch.from_numpy(each) for name, each in fitted.weights.items()})
    expected = plain(torch.from_numpy(task.val.vectors)).softmax(dim=1).detach()
    np.testing.assert_allclose(fitted.probabilities(task.val.vectors), expected, atol=1e-5)


@pytest.mark.parametrize("hidden", [1, 8, 32])
def test_no_batched_product_has_an_inner_size_of_one(hidden):
    """On CUDA one needs Triton and a C compiler. A last batch of one row would make one, as would a narrow layer."""
    inner_sizes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.bmm, torch.ops.aten.baddbmm):
                inner_sizes.add(args[-1].shape[1])
            return func(*args, **(kwargs or {}))

    task = simulated(33, (6,))
    assert len(task.train.labels) % 32 == 1
    point = Point(1e-2, 32, hidden, 0.0)
    with Watch():
        fitted = MlpProbe({name: [value] for name, value in point._asdict().items()}, False, 3, 5, "cpu").fit(task)
    assert min(inner_sizes) > 1
    assert fitted.curves["val_loss"] == pytest.approx(train_plain(task, as_tensors(task, CPU), point, 3)[1], rel=1e-3)


def test_a_diverged_probe_harms_no_other_and_never_wins():
    task = simulated(60, (8,))
    assert MlpProbe({"lr": [1e30, 1e-3]}, False, 3, 5, "cpu").fit(task).settings["lr"] == 1e-3
    with pytest.raises(InputError, match="never finite"):
        MlpProbe({"lr": [1e30]}, False, 3, 5, "cpu").fit(task)


@pytest.mark.gpu
def test_vectors_too_large_for_the_gpu_train_the_same(monkeypatch):
    task = simulated(200, (64,))
    resident = MlpProbe({}, False, 3, 5, "cuda").fit(task)
    monkeypatch.setattr("featurestore.probes.mlp.training.free_memory", lambda device: 0)
    assert MlpProbe({}, False, 3, 5, "cuda").fit(task).curves["val_loss"] == pytest.approx(resident.curves["val_loss"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning = [0.1]", "Unknown key 'learning'"),
        ("dropout = [1.5]", "dropout.*< 1"),
        ("hidden = ['wide']", "hidden.*Expected int"),
        ("lr = nan", "lr"),
        ("lr = inf", "lr"),
        ("lr = []", "0 points"),
        ("lr: 0.1", "Can't read the grid"),
        ("", "no settings"),
    ],
)
def test_a_bad_grid_file_is_explained(tmp_path, text, message):
    (tmp_path / "grid.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        points(read_grid(tmp_path / "grid.toml"))


def test_by_default_few_rows_get_enough_steps():
    random = np.random.default_rng(0)
    centres = random.standard_normal((20, 24))
    classes = np.arange(260) % 20
    vectors = (centres[classes] + 0.5 * random.standard_normal((260, 24))).astype(np.float32)
    task = Problem(LabelledVectors(vectors[:60], classes[:60]), LabelledVectors(vectors[60:], classes[60:]), (24,), 20)
    assert MlpProbe({}, False, 20, None, "cpu").fit(task).val_score < 0.7
    fitted = MlpProbe({}, False, None, None, "cpu").fit(task)
    assert fitted.val_score > 0.9
    assert not fitted.warnings
    [warning] = MlpProbe({"lr": [1e-5], "batch_size": [1]}, False, None, None, "cpu").fit(task).warnings
    assert "still improving" in warning
