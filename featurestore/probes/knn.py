"""The vote of the k nearest train rows, equal to scikit-learn's KNeighborsClassifier and KNeighborsRegressor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, Problem, Settings, best_on_val
from featurestore.probes.faiss_gpu import choose_gpu
from featurestore.probes.neighbours import Neighbours, checked_metric, distances, in_space, nearest
from featurestore.probes.neighbours.index_cache import Matrix, index_of

WEIGHTS = ("uniform", "distance")


class Knn:
    """Nearest neighbours, with k chosen on val."""

    name = "knn"
    kind = "knn"
    stops_on_val = False

    def __init__(
        self, k: Sequence[int], metric: str, weights: str, device: str | None = None, approximate: bool = False
    ) -> None:
        if not k or not all(isinstance(each, int) and each >= 1 for each in k):
            raise InputError("k must be a whole number, 1 or more.")
        if weights not in WEIGHTS:
            raise InputError(f"Unknown weights {weights!r}. Use uniform or distance.")
        self.options: Settings = {"k": sorted(set(map(int, k))), "metric": checked_metric(metric), "weights": weights}
        if approximate:
            self.options["approximate"] = True
        self.gpu = choose_gpu(device)

    def fit(self, problem: Problem) -> Fitted:
        voters = self._voters(problem)
        ks = self.options["k"]
        votes = zip(ks, voters.vote(problem.val.vectors, ks), strict=True)
        return best_on_val((replace(self._fitted(voters, k), val_probabilities=each) for k, each in votes), problem)

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        return self._fitted(self._voters(problem), settings["k"])

    def _voters(self, problem: Problem) -> "_Voters":
        return _Voters(
            problem, self.options["metric"], self.options["weights"], self.gpu, "approximate" in self.options
        )

    def _fitted(self, voters: "_Voters", k: int) -> Fitted:
        rows = len(voters.train.vectors)
        notes = [f"k = {k} is more than the {rows} train rows, so they all vote."] if k > rows else []
        if voters.index:
            notes.append(f"The neighbours are approximate, at a measured recall of {voters.index.recall:.3f}.")
        elif "approximate" in self.options:
            notes.append(f"The neighbours are exact, since an index of {rows:,} such rows would gain nothing.")
        return Fitted(lambda vectors: voters.vote(vectors, [k])[0], {**self.options, "k": k}, warnings=tuple(notes))


class _Voters:
    """The train rows, ready to be searched."""

    def __init__(self, problem: Problem, metric: str, weights: str, gpu: int | None, approximate: bool) -> None:
        train = problem.train
        self.train = train
        self.classes = problem.classes
        self.truth = None  # class numbers vote with no matrix
        self.codes = train.labels  # equal for rows of equal labels
        if problem.target.task != "classes":
            self.truth = problem.target.as_matrix(train.labels, problem.classes)
            packed = np.packbits(self.truth, axis=1) if self.truth.dtype == bool else self.truth
            self.codes = np.unique(packed, axis=0, return_inverse=True)[1].ravel()
        self.metric = metric
        self.weights = weights
        self.gpu = gpu
        self.indexed = Matrix(train.vectors)
        self.index = index_of(self.indexed, metric) if approximate else None
        self.rows = train.vectors if self.index else in_space(train.vectors, metric)

    def vote(self, vectors: np.ndarray, ks: Sequence[int]) -> list[np.ndarray]:
        """Each class's share of the vote, or the voters' mean number, for each k, from one search."""
        queries = in_space(vectors, self.metric)
        if self.index:
            found = self.index.search(self.indexed, queries, max(ks))
        else:
            found = nearest(self.rows, queries, max(ks), self.gpu)
        return [self._vote(vectors, found, min(k, len(self.rows))) for k in ks]

    def _vote(self, vectors: np.ndarray, found: Neighbours, k: int) -> np.ndarray:
        positions = found.positions[:, :k].copy()
        far = distances(found.squares[:, :k], self.metric)
        if not self.index and (unsure := self._unsure(found, k)).any():
            positions[unsure] = self._as_scikit_learn(vectors[unsure], k)
        votes = np.zeros((len(vectors), self.classes))
        strengths = self._strengths(far)
        if self.truth is None:
            np.add.at(votes, (np.arange(len(vectors))[:, None], self.codes[positions]), strengths)
        else:
            for voters, strength in zip(positions.T, strengths.T, strict=True):
                votes += strength[:, None] * self.truth[voters]
        return votes / strengths.sum(axis=1, keepdims=True)

    def _strengths(self, far: np.ndarray) -> np.ndarray:
        if self.weights == "uniform":
            return np.ones_like(far)
        same = far == 0
        return np.where(same.any(axis=1, keepdims=True), same, 1 / np.where(same, 1, far))

    def _unsure(self, found: Neighbours, k: int) -> np.ndarray:
        """Queries where rows of different labels tie for the last place, or more contend than the shortlist holds."""
        labels = self.codes[found.positions]
        tied = found.squares == found.squares[:, k - 1 : k]
        disputed = tied[:, k:].any(axis=1) & (tied & (labels != labels[:, k - 1 : k])).any(axis=1)
        return disputed | (np.isfinite(found.squares[:, -1]) & (found.squares.shape[1] < len(self.rows)))

    def _as_scikit_learn(self, vectors: np.ndarray, k: int) -> np.ndarray:
        """Ask scikit-learn for the neighbours. Which of two equal rows it keeps follows no rule but its heap's."""
        from sklearn.neighbors import NearestNeighbors

        # Its cosine search copies the rows, and its Euclidean one streams them.
        if self.metric == "cosine" and not isinstance(self.rows, np.memmap):
            index = NearestNeighbors(metric="cosine").fit(self.train.vectors.astype(np.float64))
            return index.kneighbors(vectors.astype(np.float64), k, return_distance=False)
        return NearestNeighbors().fit(self.rows).kneighbors(in_space(vectors, self.metric), k, return_distance=False)
