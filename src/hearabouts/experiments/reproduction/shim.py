"""Shim et al.: the ablation, the most confused pairs of classes, and t-SNE of the baseline and the proposal."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, override

from hearabouts.evaluation.intervals import Estimate
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.experiments.comparison.results import Comparison
from hearabouts.experiments.comparison.scores import ALL, UNSEEN
from hearabouts.experiments.comparison.tables import format_estimate
from hearabouts.experiments.reproduction.experiment import Exhibit, Experiment, Row
from hearabouts.experiments.reproduction.results import Claim, assess_claim
from hearabouts.reports.diagnostics import project_embeddings
from hearabouts.reports.figures import plot_ablation, plot_embedding_panels
from hearabouts.text import Table
from hearabouts.types import FloatArray

_BASELINE, _PROPOSAL = "ResNet + mixup", "LCNN + mixup + SpecAugment + CBAM"
_PAPER_ACCURACIES = {
    "ResNet": 65.1,
    _BASELINE: 65.3,
    "ResNet + SpecAugment": 66.7,
    "ResNet + mixup + SpecAugment": 67.3,
    "LCNN": 67.1,
    "LCNN + mixup": 68.4,
    "LCNN + SpecAugment": 69.2,
    "LCNN + mixup + SpecAugment": 69.4,
    "LCNN + SE": 68.0,
    "LCNN + CBAM": 68.3,
    "LCNN + SE + CBAM": 68.2,
    "LCNN + mixup + SpecAugment + SE": 69.8,
    _PROPOSAL: 70.4,
}


class _PairCounts(NamedTuple):
    name: str
    baseline: int
    proposal: int


_PAPER_PAIRS = (
    _PairCounts("metro / tram", 114, 81),
    _PairCounts("airport / shopping_mall", 107, 101),
    _PairCounts("metro_station / shopping_mall", 84, 56),
    _PairCounts("shopping_mall / street_pedestrian", 83, 88),
    _PairCounts("public_square / street_pedestrian", 74, 70),
)


class Shim(Experiment):
    title: ClassVar[str] = "A light CNN for confusable scenes"
    citation: ClassVar[str] = "Shim et al."
    paper_data: ClassVar[str] = "TAU Urban Acoustic Scenes 2020 Mobile"
    reference: ClassVar[str] = _BASELINE
    table_names: ClassVar[tuple[str, ...]] = ("ablation", "confused-pairs", "confused-pairs-paper")
    figure_names: ClassVar[tuple[str, ...]] = ("ablation", "t-sne")

    @override
    def list_rows(self) -> dict[str, Row]:
        return {title: _parse_row_title(title) for title in _PAPER_ACCURACIES}

    @override
    def list_curve_rows(self) -> list[str]:
        return [_BASELINE, _PROPOSAL]

    @override
    def assess_claims(self, comparison: Comparison) -> list[Claim]:
        def assess_gain(text: str, title: str, other_title: str) -> Claim:
            paper_gain = _PAPER_ACCURACIES[title] - _PAPER_ACCURACIES[other_title]
            return assess_claim(text, f"{paper_gain:+.1f}", comparison.difference(title, other_title))

        _, baseline_total, proposal_total = _sum_pairs(_PAPER_PAIRS)
        return [
            assess_gain(f"The proposal beats the baseline, {_BASELINE}", _PROPOSAL, _BASELINE),
            assess_claim(
                "The proposal makes fewer errors on the baseline's five worst pairs",
                f"{baseline_total} to {proposal_total} errors",
                _estimate_confusion_change(comparison),
                -1,
            ),
            assess_gain("LCNN beats ResNet", "LCNN", "ResNet"),
            *(
                assess_gain(f"{network} gains from {components}", title, network)
                for title in _PAPER_ACCURACIES
                for network, _, components in [title.partition(" + ")]
                if 0 < title.count(" + ") < 3
            ),
            assess_gain("With both augmentations, CBAM beats no attention", _PROPOSAL, "LCNN + mixup + SpecAugment"),
            assess_gain("With both augmentations, CBAM beats SE", _PROPOSAL, "LCNN + mixup + SpecAugment + SE"),
        ]

    @override
    def build_exhibits(self, comparison: Comparison) -> dict[str, Exhibit]:
        baseline_counts, proposal_counts = (_count_pairs(comparison, title) for title in (_BASELINE, _PROPOSAL))
        pairs = [
            _PairCounts(" / ".join(labels), baseline_counts[labels], proposal_counts.get(labels, 0))
            for labels in _list_worst_pairs(comparison)
        ]
        return {
            "ablation": _build_ablation(comparison),
            "confused-pairs": Exhibit(
                "The most confused pairs",
                "Errors in both directions on the five pairs that the baseline confuses most, over all runs. The pairs "
                "are chosen by the baseline's own errors, which favors any other system.",
                _build_pair_table(pairs),
            ),
            "confused-pairs-paper": Exhibit("The same in the paper", "", _build_pair_table(_PAPER_PAIRS)),
            "t-sne": _build_embedding_maps(comparison),
        }


def _parse_row_title(title: str) -> Row:
    network, *components = title.lower().split(" + ")
    settings: dict[str, object] = {
        "attention": "+".join(name for name in components if name in ("se", "cbam")) or "none"
    }
    settings |= {} if "mixup" in components else {"mixup_alpha": 0}
    settings |= {} if "specaugment" in components else {"mask_bands": 0, "mask_frames": 0}
    return "lcnn", {"name": network, "network": network, **settings}


def _count_pairs(comparison: Comparison, title: str) -> dict[tuple[str, str], int]:
    return {pair.labels: pair.count for row in comparison.rows if row.recipe == title for pair in row.confused_pairs}


def _list_worst_pairs(comparison: Comparison) -> list[tuple[str, str]]:
    return list(_count_pairs(comparison, _BASELINE))[: len(_PAPER_PAIRS)]


def _estimate_confusion_change(comparison: Comparison) -> Estimate | None:
    """Estimate the change in the fraction of clips that are errors on the baseline's worst pairs."""
    if not (worst_pairs := set(_list_worst_pairs(comparison))):
        return None

    def mark_confusions(predictions: LabeledPredictions) -> list[float]:
        pairs = zip(predictions.true_labels, predictions.predicted_labels, strict=True)
        return [float((min(pair), max(pair)) in worst_pairs) for pair in pairs]

    return comparison.scores.estimate_outcome_difference(_PROPOSAL, _BASELINE, mark_confusions)


def _build_ablation(comparison: Comparison) -> Exhibit:
    columns = [column for column in (UNSEEN, ALL) if column in comparison.columns]
    gains = {title: comparison.difference(title, _BASELINE) for title in _PAPER_ACCURACIES}
    rows = [
        [
            row.recipe,
            f"{_PAPER_ACCURACIES[row.recipe]:.1f}",
            *(format_estimate(row.accuracy[column]) for column in columns),
            f"{_PAPER_ACCURACIES[row.recipe] - _PAPER_ACCURACIES[_BASELINE]:+.1f}",
            "+0.0" if row.recipe == _BASELINE else format_estimate(gains[row.recipe], signed=True),
        ]
        for row in comparison.rows
    ]
    header = ["system", "paper", *(f"ours {column}" for column in columns), "paper's gain", "our gain"]
    paper_gains = {
        title: (accuracy - _PAPER_ACCURACIES[_BASELINE]) / 100 for title, accuracy in _PAPER_ACCURACIES.items()
    }
    return Exhibit(
        "The ablation",
        f"Accuracy in %, and the gain over {_BASELINE} in points. "
        "The ResNet is a reconstruction from its depths and widths.",
        Table("Ablation", header, rows),
        plot_ablation(paper_gains, gains, _BASELINE),
    )


def _sum_pairs(pairs: Sequence[_PairCounts]) -> _PairCounts:
    return _PairCounts("total", sum(pair.baseline for pair in pairs), sum(pair.proposal for pair in pairs))


def _build_pair_table(pairs: Sequence[_PairCounts]) -> Table:
    rows = [
        [name, str(baseline), str(proposal), str(baseline - proposal)]
        for name, baseline, proposal in [*pairs, _sum_pairs(pairs)]
    ]
    return Table("Confused pairs", ["classes", "baseline", "proposal", "reduction"], rows)


def _build_embedding_maps(comparison: Comparison) -> Exhibit:
    panels: dict[str, tuple[FloatArray, list[str]] | str] = {}
    for role, title in (("Baseline", _BASELINE), ("Proposal", _PROPOSAL)):
        predictions = next(result.outcomes for result in comparison.results if result.run.title == title)
        projection = project_embeddings(predictions)
        panels[f"{role}: {title}"] = (
            projection
            if isinstance(projection, str)
            else (projection[1], [predictions.true_labels[index] for index in projection[0]])
        )
    caption = "The embeddings of the first run's scored clips."
    return Exhibit("t-SNE of the baseline and the proposal", caption, figure=plot_embedding_panels(panels))
