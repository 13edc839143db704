"""Successive halving over models' views on growing samples of train. Only the survivors are embedded in full."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from featurestore.engine.backends import Machine, can_take_windows
from featurestore.engine.materialize import materialize
from featurestore.engine.sample import embed_sample
from featurestore.errors import for_reader, warn
from featurestore.evaluation.setups.spaces import SHARED_VIEWS
from featurestore.models.views import depth_for
from featurestore.probes.stacking.choosing import ridge_trials
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.probes.stacking.shortlist import AS_GOOD, shortlist
from featurestore.store import FeatureName, Store
from featurestore.util.progress import progress_bar
from featurestore.workflows.auto.budget import Budget
from featurestore.workflows.auto.offers import vector_offers
from featurestore.workflows.auto.pool import Pool
from featurestore.workflows.auto.sources import Source
from featurestore.workflows.auto.variants import Variant, in_windows, prompted, unsearched

log = logging.getLogger(__name__)

FIRST_ROWS = 500
LAST_ROWS = 1500
PILOT_ROWS = 60  # which tell how many more a budget allows
GROWTH = 1.5  # a sample that would grow by less is not worth loading the models again
FIRST_BLOCKS = 12
LAST_BLOCKS = 6
LEAST_GAIN = 0.01  # as a share of what is explained
PRICE = 0.4  # the further gain that is asked for one more pass of the costliest view over MANY_ROWS or more
MANY_ROWS = 10_000
CUT_SHARE = 0.05  # of the sampled rows, from which windows are tried
SEARCH_SHARE = 0.3  # of a budget
EMBEDDING_SHARE = 0.7  # of what the search leaves


class Search:
    """Finds the views of some models that are worth having. It sees the labels of `pool.train` alone."""

    def __init__(self, store: Store, pool: Pool, machine: Machine, budget: Budget) -> None:
        self.store = store
        self.pool = pool
        self.dataset = pool.dataset
        self.machine = machine
        self.budget = budget
        self._paces: dict[str, float] = {}  # by model: seconds for a row and a unit of cost
        self._sampled = 0
        self._costliest = 1.0
        self._cut: defaultdict[str, list[str]] = defaultdict(list)  # by model, the inputs that it often truncates

    def survivors(self, models: Sequence[Variant]) -> list[Variant]:
        if not len(self.pool.test):
            log.info("With no test split every row is scored, so no label may choose views: a fixed few are embedded.")
            return [unsearched(variant, self.dataset) for variant in models]
        classes = self.pool.target.classes(self.pool.labels[self.pool.train]).tolist()
        variants = [*models, *(each for model in models for each in prompted(self.store, model, self.dataset, classes))]
        deadline = self.budget.deadline(SEARCH_SHARE)
        size = FIRST_ROWS
        if self.budget.bounded:
            variants = [variant for variant in variants if self._piloted(variant, variant is variants[0], deadline)]
            size = self._affordable(variants, FIRST_ROWS, deadline)
            size = size if size > GROWTH * self._sampled else self._sampled
        rows = self._sample(size)
        sources = self._embed(variants, rows)
        windows = [self._in_windows(each) for each in models if self._cut[each.settings.name]]
        if time.monotonic() < deadline:
            sources += self._embed(windows, rows)
            variants += windows
        self._costliest = max(source.cost for source in sources)
        if self._affordable(variants, LAST_ROWS, deadline) > GROWTH * len(rows):
            variants = self._narrowed(variants, sources, rows, FIRST_BLOCKS)
            rows = self._sample(self._affordable(variants, LAST_ROWS, deadline))
            sources = self._embed(variants, rows)
        return self._with_usual(models, self._narrowed(variants, sources, rows, LAST_BLOCKS))

    def materialize(self, variant: Variant) -> None:
        """Embed a survivor in full. Inputs that stop at one layer of one tower share a job."""
        settings = variant.settings
        jobs = defaultdict(list)
        for name, views in variant.views.items():
            jobs[settings.traits.tower_for(variant.kinds(self.dataset, name)), depth_for(views)].append(name)
        for names in jobs.values():
            views = list(dict.fromkeys(view for name in names for view in variant.views[name]))
            log.info("Embedding in full with %s: %s of %s.", settings.name, ", ".join(views), ", ".join(names))
            materialize(
                self.store,
                variant.model,
                dataset=self.dataset.name,
                name=settings.name,
                splits=self.pool.splits,
                inputs={name: variant.inputs[name] for name in names},
                views=views,
                precision=settings.recipe.precision,  # type: ignore[arg-type]
                device=self.machine.device,
                trust_remote_code=self.machine.trust_remote_code,
            )

    def _sample(self, size: int) -> LabelledRows:
        return self.pool.labelled(self.pool.train).sample(size, self.pool.seed)

    def _piloted(self, variant: Variant, needed: bool, deadline: float) -> bool:
        """Time a variant on a few rows, if there is time. The first call also loads libraries, so a second counts."""
        if not needed and time.monotonic() > deadline:
            warn(f"There was no time to try {variant.settings.name}. Raise --budget.")
            return False
        log.info("Timing %s on a few rows.", variant.settings.name)
        for size in (PILOT_ROWS // 10, PILOT_ROWS) if needed else (PILOT_ROWS,):
            self._embed([variant], self._sample(size), is_pilot=True)
        return True

    def _affordable(self, variants: Sequence[Variant], most: int, deadline: float) -> int:
        """The size of the largest sample that can be embedded before a deadline."""
        most = min(most, len(self.pool.train))
        if not self.budget.bounded:
            return most
        more = max(0, deadline - time.monotonic()) / max(self._seconds_a_row(variants), 1e-9)
        return int(min(most, self._sampled + more))

    def _seconds_a_row(self, variants: Sequence[Variant]) -> float:
        return sum(self._paces[each.settings.name] * each.cost(self.dataset) for each in variants if each.views)

    def _embed(self, variants: Sequence[Variant], rows: LabelledRows, is_pilot: bool = False) -> list[Source]:
        sources = []
        for variant in variants:
            settings = variant.settings
            if not is_pilot:
                count = len(variant.features)
                log.info("Trying %d views of %s on %s train rows.", count, settings.name, f"{len(rows):,}")
            started = time.monotonic()
            dataset = self.dataset.with_inputs(variant.inputs)
            positions = dict(self.pool.by_split(rows.numbers))
            sampled = embed_sample(self.store, settings, dataset, positions, variant.views, self.machine)
            new_rows = len(rows) - self._sampled if settings.name in self._paces else len(rows)
            if new_rows > 0:
                self._paces[settings.name] = (time.monotonic() - started) / new_rows / variant.cost(dataset)
            cut = [name for name, each in sampled.items() if each.truncated.mean() >= CUT_SHARE]
            self._cut[settings.name] = cut if can_take_windows(settings) else []
            for feature in variant.features:
                sources.append(self._source(variant, feature, rows, sampled[feature.input].vectors[str(feature.view)]))
        self._sampled = len(rows)
        return sources

    def _source(self, variant: Variant, feature: FeatureName, rows: LabelledRows, vectors: np.ndarray) -> Source:
        present = np.zeros(len(self.pool), bool)
        present[rows.numbers] = ~np.isnan(vectors).any(axis=1) & bool(vectors.shape[1])

        def read(numbers: np.ndarray) -> np.ndarray:
            return vectors[np.searchsorted(rows.numbers, numbers)]

        columns = variant.inputs[feature.input]
        kinds = tuple(variant.kinds(self.dataset, feature.input))
        traits = variant.settings.traits
        return Source(feature, vectors.shape[1], present, read, columns, kinds, str(feature.view), traits)

    def _in_windows(self, variant: Variant) -> Variant:
        return in_windows(self.store, variant, self.dataset, self._cut[variant.settings.name])

    def _narrowed(
        self, variants: Sequence[Variant], sources: Sequence[Source], rows: LabelledRows, most: int
    ) -> list[Variant]:
        """The views of the best blocks. One that needs more layers or inputs must gain enough to pay for them."""
        offers = {offer.candidate: offer for offer in vector_offers(sources, rows)}
        with progress_bar("views", len(offers), "blocks") as bar:
            trials, rows = ridge_trials(list(offers), rows, self.pool.seed, bar.update)
        self.pool.searched = max(self.pool.searched, len(trials))
        price = self._price(len(self.pool) - len(rows)) / self._costliest

        def needed(candidates: Sequence[Candidate]) -> list[Variant]:
            features = dict.fromkeys(source.name for each in candidates for source in offers[each].sources)
            return [narrowed for variant in variants if (narrowed := variant.only(features)).views]

        def added(others: Sequence[Candidate], candidate: Candidate) -> float:
            return self._cost(needed([*others, candidate])) - self._cost(needed(others))

        def fee(others: Sequence[Candidate], candidate: Candidate) -> float:
            if not self._in_time(needed([*others, candidate])):
                return np.inf
            return LEAST_GAIN + price * added(others, candidate)

        picks = shortlist(trials, rows, len(trials), fee)
        kept = [pick.trial.candidate for pick in picks if pick.gain][:most]
        kept = kept or [min((trial.candidate for trial in trials), key=lambda each: each.cost)]
        # Those that come for nothing get another chance, with more rows.
        free = (pick.trial.candidate for pick in picks if not pick.gain and not added(kept, pick.trial.candidate))
        kept += islice(free, max(0, most // 2 - len(kept)))
        best = shortlist(trials, rows, 1)[0]
        if best.gain and added(kept, best.trial.candidate) and not self.budget.bounded:
            name = best.trial.candidate.name
            log.info(for_reader("%s is best alone, but not by enough to be worth its time. --budget allows it."), name)
        return needed(kept)

    def _price(self, rows_left: int) -> float:
        """The gain that one more pass of the costliest view must bring. Under a budget, time is there to be used."""
        return AS_GOOD + (0 if self.budget.bounded else PRICE * min(1, rows_left / MANY_ROWS))

    def _cost(self, variants: Sequence[Variant]) -> float:
        return sum(variant.cost(self.dataset) for variant in variants)

    def _in_time(self, variants: Sequence[Variant]) -> bool:
        if not self.budget.bounded:
            return True
        return self._seconds_a_row(variants) * (len(self.pool) - self._sampled) <= EMBEDDING_SHARE * self.budget.left

    def _with_usual(self, models: Sequence[Variant], survivors: list[Variant]) -> list[Variant]:
        """Add the views that the models were trained to give, where they cost nothing more or are whole embeddings."""
        variants = {variant.settings.name: variant for variant in survivors}
        for model in models:
            for name in self._usual_inputs(model, variants.get(model.settings.name)):
                own = variants.get(model.settings.name, model.only([]))
                widened = variants | {
                    model.settings.name: model.only(dict.fromkeys([model.usual(name), *own.features]))
                }
                if self._paces.keys() >= widened.keys() and self._in_time(list(widened.values())):
                    variants = widened
        return list(variants.values())

    def _usual_inputs(self, model: Variant, survivor: Variant | None) -> Iterator[str]:
        for name, columns in model.inputs.items():
            runs_whole = survivor and name in survivor.views and depth_for(survivor.views[name]) is None
            if runs_whole or (len(columns) == 1 and model.usual(name).view in SHARED_VIEWS):
                yield name
