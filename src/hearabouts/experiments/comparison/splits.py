"""Which folds a comparison runs, and which clips it scores in each."""

from collections.abc import Collection, Iterable, Sequence
from copy import replace
from typing import Literal

from hearabouts.data.dataset import Dataset, Split, find_missing_files, raise_errors
from hearabouts.data.features import load_features
from hearabouts.data.splits import ensure_test_split, find_group_links, split_by_group
from hearabouts.errors import DataError
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd
from hearabouts.training.recipes.settings import Recipe

type ScoredSplit = Literal["test", "validation"]
SCORED_SPLITS = ("test", "validation")
_VALIDATION_FRACTION = 0.25


def select_folds(dataset: Dataset, folds: int | str | Iterable[int | str]) -> list[str | None]:
    """Return the names of `folds`, or else of all folds. None stands for the data set's own split."""
    names: list[str | None] = list(dict.fromkeys(map(str, [folds] if isinstance(folds, int | str) else folds)))
    return names or ([None] if dataset.own_split or not dataset.folds else list(dataset.folds))


def assign_scored_clips(
    dataset: Dataset, folds: Sequence[str | None], split_name: ScoredSplit, recipes: Collection[Recipe], job: Job
) -> Dataset:
    """Return the data set with the clips to score as the test split of each of `folds`.

    Training never receives a test split, so scored clips cannot choose an epoch or set a temperature.
    """
    if folds == [None] and recipes:  # Saved models alone need no training clips.
        dataset = ensure_test_split(dataset, job, _find_required_devices(dataset.split(), recipes))
    if split_name == "test":
        return dataset
    splits = {fold: _build_validation_split(dataset, fold, recipes, job) for fold in folds}
    return replace(
        dataset, folds={fold: splits[fold] for fold in folds if fold is not None}, own_split=splits.get(None)
    )


def _build_validation_split(dataset: Dataset, fold: str | None, recipes: Collection[Recipe], job: Job) -> Split:
    """Score the fold's own validation clips, or else the same held-out training groups for every recipe and seed."""
    split = dataset.split(fold)
    if any(clip.label for clip in split.validation):
        return Split(train=split.train, test=split.validation)
    raise_errors([*dataset.problems, *find_missing_files(split.train).values()])
    features, _ = load_features(split.train, FrontEnd(), job)
    required_devices = _find_required_devices(split, recipes)
    links = find_group_links(features, job)
    train_clips, scored_clips = split_by_group(split.train, _VALIDATION_FRACTION, 0, links, required_devices)
    if not any(clip.label for clip in scored_clips):
        raise DataError(
            f"{dataset.format_title(fold)}: too few separate recordings to hold any out for validation; "
            "give two or more training recordings for each label"
        )
    return Split(train=tuple(train_clips), test=tuple(scored_clips))


def _find_required_devices(split: Split, recipes: Collection[Recipe]) -> set[str]:
    return {device for recipe in recipes for device in recipe.method.find_required_devices(split.train)}
