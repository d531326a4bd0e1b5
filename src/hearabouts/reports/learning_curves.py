"""Plot the learning curve in a model's card."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hearabouts.reports import charts
from hearabouts.reports.charts import Chart

_ACCURACY_PREFIX = "validation_accuracy"
_MAX_SERIES_COUNT = 14


@dataclass(frozen=True)
class Panel:
    title: str
    chart: Chart


def plot_learning_curves(curve: Sequence[Mapping[str, float]]) -> list[Panel] | str:
    """Return a panel for the losses, the learning rate and the validation accuracy, or the reason for having none."""
    if len(curve) < 2:
        return "the model has no record of two or more epochs, as a head that is fitted in one step has none"
    series_by_panel: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for epoch_index, metrics in enumerate(curve, 1):
        for name in (name for name in metrics if name not in ("epoch", "step")):
            title, series_name = _assign_panel(name)
            series = series_by_panel.setdefault(title, {}).setdefault(series_name, [])
            series.append((metrics.get("epoch", epoch_index), metrics[name]))
    return [
        Panel(title, charts.plot_curves(dict(list(series.items())[:_MAX_SERIES_COUNT]), title == "Validation accuracy"))
        for title, series in sorted(series_by_panel.items(), key=lambda item: item[0] != "Losses")
    ][:_MAX_SERIES_COUNT]


def _assign_panel(name: str) -> tuple[str, str]:
    """Return the titles of a metric's panel and series. Distances are far smaller than losses, so each has its own."""
    if name.startswith(_ACCURACY_PREFIX):
        return "Validation accuracy", name.partition("/")[2] or "(all)"
    title = name.replace("_", " ")
    return ("Losses" if name.endswith("loss") else "MMD" if name == "mmd" else title.capitalize()), title
