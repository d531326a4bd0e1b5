"""Align the runs of a comparison by clip, and estimate accuracies and differences on subsets of the clips."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from hearabouts.data.dataset import Clip, Dataset, list_devices
from hearabouts.data.splits import compute_group_ids, find_group_links
from hearabouts.errors import DataError, UsageError, format_spelling_hint
from hearabouts.evaluation.intervals import Estimate, estimate_accuracy, estimate_difference
from hearabouts.evaluation.labeled_predictions import LabeledPredictions, is_unseen
from hearabouts.evaluation.metrics import group_indices_by_name
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.runs import RunResult
from hearabouts.frontend.cache import Features
from hearabouts.text import make_name_key
from hearabouts.types import FloatArray, IntArray

ALL, UNSEEN = "(all)", "(unseen)"

type _Observation = tuple[str | None, Clip]
"""A fold and one of its scored clips."""
type _OutcomesByRun = dict[tuple[str, int], dict[_Observation, float]]
"""By a recipe's title and a seed."""
type _OutcomeFunction = Callable[[LabeledPredictions], Iterable[float]]
"""Returns a value in [0, 1] for each clip."""


class Scores:
    """Each recipe's correctness on the observations that every recipe scored with every seed."""

    def __init__(self, results: Sequence[RunResult], dataset: Dataset, job: Job) -> None:
        self._results = results
        outcomes_by_run = self._index_outcomes(lambda predictions: predictions.is_correct)
        first_outcomes = next(iter(outcomes_by_run.values()))
        self._observations = observations = [
            key for key in first_outcomes if all(key in outcomes for outcomes in outcomes_by_run.values())
        ]
        if not observations:
            raise DataError(f"{dataset.source}: no scored clip can be read by every recipe; run `hearabouts check`")
        self.is_correct = self._align_outcomes(outcomes_by_run)
        """For each recipe, shaped (seeds, observations)."""
        self.clips = [clip for _, clip in observations]
        self.group_id_by_clip = _compute_group_ids(results, dataset, job)
        self._group_ids = np.array([self.group_id_by_clip[clip] for clip in self.clips])

        self._device_indices = {
            device: np.array(indices)
            for device, indices in group_indices_by_name([clip.device for clip in self.clips]).items()
        }
        unseen_mask = _compute_unseen_mask(observations, results, dataset)
        self.always_unseen_devices = frozenset(
            device for device, indices in self._device_indices.items() if unseen_mask[indices].all()
        )
        self.columns: dict[str, IntArray] = dict(self._device_indices) if len(self._device_indices) > 1 else {}
        """The indices of each column's observations."""
        if unseen_mask.any():
            self.columns[UNSEEN] = np.flatnonzero(unseen_mask)
        self.columns[ALL] = np.arange(len(observations))

    def get_devices(self, indices: IntArray) -> list[str]:
        return list_devices(self.clips[index] for index in indices)

    def select_devices(self, devices: Collection[str] | None) -> IntArray:
        """Return the indices of the observations of `devices`, which may also name a column such as `(unseen)`."""
        if devices is None:
            return self.columns[ALL]
        if isinstance(devices, str):
            raise UsageError(f"devices must be a list of names, got a string; pass devices=[{devices!r}]")
        choices = self._device_indices | self.columns
        indices_by_key = {make_name_key(name): indices for name, indices in choices.items()}
        selections = []
        for device in map(str, devices):
            if make_name_key(device) not in indices_by_key:
                raise UsageError(
                    f"the comparison scored no clip of the device '{device}'; {format_spelling_hint(device, choices)}"
                )
            selections.append(indices_by_key[make_name_key(device)])
        if not selections:
            raise UsageError("devices is empty; name a device, or pass None for all")
        return np.unique(np.concatenate(selections))

    def compute_seed_accuracies(self, title: str, indices: IntArray) -> list[float]:
        return self.is_correct[title][:, indices].mean(axis=1).tolist()

    def estimate_accuracy(self, title: str, indices: IntArray) -> Estimate:
        return estimate_accuracy(self.is_correct[title][:, indices], self._group_ids[indices])

    def estimate_difference(self, title: str, other_title: str, indices: IntArray) -> Estimate:
        if title == other_title:
            return Estimate(0.0, 0.0, 0.0)
        return estimate_difference(
            self.is_correct[title][:, indices] - self.is_correct[other_title][:, indices], self._group_ids[indices]
        )

    def estimate_device_mean(self, title: str, other_title: str, devices: Collection[str]) -> Estimate | None:
        """Estimate the difference in accuracy, with equal weights for those of `devices` that were scored, if any."""
        if not (selections := [self._device_indices[name] for name in devices if name in self._device_indices]):
            return None
        indices = np.concatenate(selections)
        weights = np.concatenate(
            [np.full(len(part), len(indices) / len(selections) / len(part)) for part in selections]
        )
        differences = self.is_correct[title][:, indices] - self.is_correct[other_title][:, indices]
        return estimate_difference(differences * weights, self._group_ids[indices])

    def estimate_outcome_difference(self, title: str, other_title: str, compute_outcomes: _OutcomeFunction) -> Estimate:
        """Estimate the difference in the mean of another outcome than correctness."""
        outcomes = self._align_outcomes(self._index_outcomes(compute_outcomes))
        return estimate_difference(outcomes[title] - outcomes[other_title], self._group_ids)

    def _index_outcomes(self, compute_outcomes: _OutcomeFunction) -> _OutcomesByRun:
        outcomes_by_run: _OutcomesByRun = defaultdict(dict)
        for result in self._results:
            run, predictions = result.run, result.outcomes
            keys = ((run.fold, clip) for clip in predictions.clips)
            outcomes_by_run[run.title, run.seed].update(zip(keys, compute_outcomes(predictions), strict=True))
        return outcomes_by_run

    def _align_outcomes(self, outcomes_by_run: _OutcomesByRun) -> dict[str, FloatArray]:
        seeds = sorted({seed for _, seed in outcomes_by_run})
        return {
            title: np.array([[outcomes_by_run[title, seed][key] for key in self._observations] for seed in seeds])
            for title in dict.fromkeys(title for title, _ in outcomes_by_run)
        }


def _compute_group_ids(results: Sequence[RunResult], dataset: Dataset, job: Job) -> dict[Clip, int]:
    """Return each clip's group. Duplicates and clips inferred to share a recording are merged into one group."""
    features: dict[Clip, Features] = {}
    for result in results:
        if result.card.frontend == results[0].card.frontend and result.outcomes.features:
            features.update(zip(result.outcomes.clips, result.outcomes.features, strict=True))
    return dict(zip(dataset.clips, compute_group_ids(dataset.clips, find_group_links(features, job)), strict=True))


def _compute_unseen_mask(
    observations: Sequence[_Observation], results: Sequence[RunResult], dataset: Dataset
) -> np.ndarray:
    """Return True for each of `observations` whose device is new to its fold's training split and to saved models."""
    pairs = {(fold, clip.device) for fold, clip in observations}
    trained_devices: dict[str | None, set[str]] = defaultdict(set)
    for fold in {result.run.fold for result in results if result.run.recipe}:
        trained_devices[fold].update(clip.device for clip in dataset.split(fold).train)
    for result in (result for result in results if not result.run.recipe):
        trained_devices[result.run.fold].update(result.outcomes.trained_devices)
    unseen_pairs = {(fold, device) for fold, device in pairs if is_unseen(device, trained_devices[fold])}
    return np.array([(fold, clip.device) in unseen_pairs for fold, clip in observations])
