"""Takeyama et al.: specialists by MCD (figure 4), and their distillation into one model (figure 5)."""

import logging
from collections import Counter
from collections.abc import Sequence
from copy import replace
from itertools import permutations
from typing import ClassVar, override

from hearabouts.data.dataset import UNKNOWN_DEVICE, Dataset, Split
from hearabouts.errors import DataError
from hearabouts.evaluation.intervals import Estimate
from hearabouts.experiments.comparison.results import Comparison
from hearabouts.experiments.comparison.tables import format_estimate
from hearabouts.experiments.reproduction.experiment import Exhibit, Experiment, Row
from hearabouts.experiments.reproduction.results import Claim, assess_claim
from hearabouts.reports.figures import plot_accuracy_panels
from hearabouts.text import Table, make_natural_sort_key
from hearabouts.training.methods.mcd import Mcd

_log = logging.getLogger(__name__)
_MAX_DEFAULT_TARGET_COUNT = 5  # as many as TAU 2020 has
_SOURCE_MARGIN = 0.01
_CONTROL = "baseline without BN"


class Takeyama(Experiment):
    title: ClassVar[str] = "Device robustness by MCD and distillation"
    citation: ClassVar[str] = "Takeyama et al."
    paper_data: ClassVar[str] = "DCASE 2019 task 1B, with about 415 training clips from each of two target devices"
    reference: ClassVar[str] = "baseline"
    table_names: ClassVar[tuple[str, ...]] = ("figure-4", "figure-5")
    figure_names: ClassVar[tuple[str, ...]] = table_names

    def __init__(self, dataset: Dataset, folds: Sequence[str | None], source: str, targets: Sequence[str]) -> None:
        """By default the source has the most labeled clips, and the targets are the other devices of every fold."""
        splits = [dataset.split(fold) for fold in folds]
        clips = [clip for split in splits for clip in split.train if clip.device != UNKNOWN_DEVICE]
        if len({clip.device for clip in clips}) < 2:
            raise DataError(
                f"{dataset.source}: this paper adapts from one device to others, but the training clips name fewer "
                "than two; add a 'device' column to the manifest"
            )
        self._source, self._targets = Mcd(source, tuple(targets)).assign_devices(clips)
        if not targets:
            common_devices = set(self._targets).intersection(
                *({clip.device for clip in split.train} for split in splits)
            )
            counts = Counter(clip.device for clip in clips if clip.device in common_devices)
            largest_devices = (device for device, _ in counts.most_common(_MAX_DEFAULT_TARGET_COUNT))
            self._targets = tuple(sorted(largest_devices, key=make_natural_sort_key))
        if not self._targets:
            raise DataError(f"{dataset.source}: no target device has training clips in every fold; select one --fold")
        self._devices = [self._source, *self._targets]
        _log.info("The source device is %s, and the targets are %s.", self._source, ", ".join(self._targets))

    @override
    def select_clips(self, dataset: Dataset) -> Dataset:
        """The baseline would otherwise train on devices that the other rows never get."""

        def filter_split(split: Split) -> Split:
            train, validation = (
                tuple(clip for clip in clips if clip.device in self._devices)
                for clips in (split.train, split.validation)
            )
            return replace(split, train=train, validation=validation)

        folds = {name: filter_split(split) for name, split in dataset.folds.items()}
        clips = dataset.clips if dataset.own_split or folds else filter_split(dataset.split()).train
        return replace(
            dataset, clips=clips, folds=folds, own_split=dataset.own_split and filter_split(dataset.own_split)
        )

    @override
    def list_rows(self) -> dict[str, Row]:
        def build_row(recipe: str, targets: Sequence[str]) -> Row:
            return recipe, {"source": self._source, "targets": list(targets)}

        baselines: dict[str, Row] = {"baseline": ("baseline", {}), _CONTROL: ("baseline", {"batch_norm": False})}
        specialists = {
            _format_specialist(method, target): build_row(method, [target])
            for target in self._targets
            for method in ("mmd", "mcd")
        }
        general_rows = {
            name.upper(): build_row(name, self._targets) for name in ("dann", "mmd", "mcd", "kd-mmd", "kd-mcd")
        }
        return baselines | specialists | general_rows

    @override
    def validate_scored_clips(self, dataset: Dataset, folds: Sequence[str | None]) -> None:
        if not any(clip.device in self._targets for fold in folds for clip in dataset.split(fold).test):
            raise DataError(
                f"{dataset.source}: the claims are about the target devices, but no scored clip is from "
                f"{' or '.join(self._targets)}; give those devices both training and test clips"
            )

    @override
    def list_curve_rows(self) -> list[str]:
        return ["MCD", "MMD", "DANN", "KD-MCD"]

    @override
    def assess_claims(self, comparison: Comparison) -> list[Claim]:
        def compare_rows(title: str, other_title: str, *devices: str) -> Estimate | None:
            return comparison.scores.estimate_device_mean(title, other_title, devices)

        source, claims = self._source, []
        for target in self._targets:
            mcd, mmd = (_format_specialist(method, target) for method in ("mcd", "mmd"))
            claims += [
                assess_claim(
                    f"{mcd} beats the baseline on {target}", "up to +12.22", compare_rows(mcd, "baseline", target)
                ),
                assess_claim(f"{mcd} beats {mmd} on {target}", "higher (fig. 4)", compare_rows(mcd, mmd, target)),
                assess_claim(
                    f"{mcd} loses on the source, {source}", "lower (fig. 4)", compare_rows(mcd, "baseline", source), -1
                ),
            ]
        if len(self._targets) == 2:  # The paper's B and C, in this order.
            for (target, other), sign in zip(permutations(self._targets), (-1, 1), strict=True):
                mcd, mmd = (_format_specialist(method, target) for method in ("mcd", "mmd"))
                text = f"On {other}, which neither saw, {mcd} {'beats' if sign > 0 else 'loses to'} {mmd}"
                claims.append(
                    assess_claim(
                        text, f"{'higher' if sign > 0 else 'lower'} (fig. 4)", compare_rows(mcd, mmd, other), sign
                    )
                )
        devices, targets = self._devices, self._targets
        control = "not tested"
        return [
            *claims,
            assess_claim(
                "MCD beats the baseline on the targets", "higher (fig. 5)", compare_rows("MCD", "baseline", *targets)
            ),
            assess_claim("MCD loses on the source", "lower (fig. 5)", compare_rows("MCD", "baseline", source), -1),
            assess_claim(
                "KD-MCD beats the baseline, averaged over devices",
                "+2.13",
                compare_rows("KD-MCD", "baseline", *devices),
            ),
            assess_claim(
                "KD-MCD loses less than a point on the source",
                "no loss",
                compare_rows("KD-MCD", "baseline", source),
                1,
                _SOURCE_MARGIN,
            ),
            assess_claim(
                "KD-MCD beats KD-MMD, averaged over devices",
                "higher (fig. 5)",
                compare_rows("KD-MCD", "KD-MMD", *devices),
            ),
            assess_claim(
                "Control: MCD beats its network unadapted, on the targets",
                control,
                compare_rows("MCD", _CONTROL, *targets),
            ),
            assess_claim(
                "Control: KD-MCD beats its network unadapted, averaged over devices",
                control,
                compare_rows("KD-MCD", _CONTROL, *devices),
            ),
        ]

    @override
    def build_exhibits(self, comparison: Comparison) -> dict[str, Exhibit]:
        specialists = {
            f"Specialists for {target}": [
                "baseline",
                *(_format_specialist(method, target) for method in ("mmd", "mcd")),
            ]
            for target in self._targets
        }
        general_models = {
            "Domain adaptation": ["baseline", "MMD", "MCD", "DANN", _CONTROL],
            "Distillation": ["baseline", "KD-MMD", "KD-MCD"],
        }
        return {
            "figure-4": self._build_figure(
                "Figure 4: a specialist for each target device",
                "In the paper, MCD is highest on a specialist's target, and below the baseline on the source.",
                specialists,
                comparison,
            ),
            "figure-5": self._build_figure(
                "Figure 5: one model for all devices",
                "In the paper, MCD gains on the targets and loses on the source, and KD-MCD gains on every device. "
                "DANN and the baseline without batch normalization (BN), which is the network that "
                "every method adapts, are added here.",
                general_models,
                comparison,
            ),
        }

    def _build_figure(
        self, title: str, caption: str, titles_by_panel: dict[str, list[str]], comparison: Comparison
    ) -> Exhibit:
        scores = comparison.scores
        scored_devices = {clip.device for clip in scores.clips}
        columns = {
            device + " (source)" * (device == self._source): scores.select_devices([device])
            for device in self._devices
            if device in scored_devices
        }
        accuracies = {
            row_title: {name: scores.estimate_accuracy(row_title, indices) for name, indices in columns.items()}
            for row_titles in titles_by_panel.values()
            for row_title in row_titles
        }
        panels = {
            name: {row_title: accuracies[row_title] for row_title in titles} for name, titles in titles_by_panel.items()
        }
        rows = [[row_title, *map(format_estimate, estimates.values())] for row_title, estimates in accuracies.items()]
        table = Table("Accuracy in %", ["recipe", *columns], rows)
        return Exhibit(title, f"{caption} Whiskers are 95 % intervals.", table, plot_accuracy_panels(panels))


def _format_specialist(method: str, target: str) -> str:
    return f"{method.upper()} for {target}"
