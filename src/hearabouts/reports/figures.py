"""Figures with their own legends, which are saved as files for use in a paper or a talk."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from hearabouts.evaluation.intervals import Estimate
from hearabouts.evaluation.metrics import group_indices_by_name
from hearabouts.reports.charts import COLORS, build_legend
from hearabouts.text import escape_unprintable
from hearabouts.types import FloatArray

_WIDTH_INCHES = 9.0
_MAX_LEGEND_ENTRY_COUNT = 30
_MAX_TEXT_LENGTH = 60


def render_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG file. Its text is never parsed as mathematics."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Missing glyphs
        figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return buffer.getvalue()


def plot_accuracy_panels(panels: Mapping[str, Mapping[str, Mapping[str, Estimate]]]) -> Figure:
    """Return grouped bars. `panels` has, for each panel's title, each system's accuracy in each group."""
    figure = Figure((_WIDTH_INCHES, 2.7 * len(panels)), layout="constrained")
    for axes, (title, systems) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        groups, width = list(next(iter(systems.values()))), 0.8 / len(systems)
        handles = []
        for index, estimates in enumerate(systems.values()):
            positions = np.arange(len(groups)) + (index - (len(systems) - 1) / 2) * width
            values, errors = _convert_to_points(list(estimates.values()))
            color = "#aab2bd" if not index else ("#56B4E9", "#E69F00", "#5fc4a5", "#dba3c2")[(index - 1) % 4]
            handles.append(
                axes.bar(positions, values, 0.92 * width, yerr=errors, color=color, ecolor="#444", capsize=2)
            )
            for position, value in zip(positions, values, strict=True):
                axes.text(
                    position, 2, f"{value:.1f}", ha="center", size=8, rotation=90 * (len(groups) * len(systems) > 18)
                )
        axes.set_xticks(range(len(groups)), list(map(_format_text, groups)))
        axes.set(ylim=(0, 100), ylabel="Accuracy (%)")
        _style_axes(axes, title)
        axes.legend(handles, map(_format_text, systems), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def plot_ablation(paper_gains: Mapping[str, float], gains: Mapping[str, Estimate], reference: str) -> Figure:
    """Return each system's gain over `reference` in the paper, beside ours with its interval."""
    figure = Figure((_WIDTH_INCHES, 1.2 + 0.3 * len(gains)), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(gains))
    values, errors = _convert_to_points(list(gains.values()))
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.plot([100 * paper_gains[title] for title in gains], positions - 0.17, "D", color=COLORS[1], label="Paper")
    axes.errorbar(values, positions + 0.17, xerr=errors, fmt="o", color=COLORS[0], label="Ours, with 95 % interval")
    axes.set_yticks(positions, list(gains))
    axes.set(ylim=(len(gains) - 0.4, -0.6), xlabel=f"Gain over {reference} (points)")
    _style_axes(axes, "")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def plot_embedding_panels(panels: Mapping[str, tuple[FloatArray, Sequence[str]] | str]) -> Figure:
    """Return a scatter plot for each panel's points and labels, or the reason for having none, with one legend."""
    figure = Figure((_WIDTH_INCHES, 5.2), layout="constrained")
    all_labels = [label for panel in panels.values() if not isinstance(panel, str) for label in panel[1]]
    entries = {entry.name: entry for entry in build_legend(list(group_indices_by_name(all_labels)))}
    handles = {}
    for axes, (title, panel) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, size=10)
        if isinstance(panel, str):
            axes.text(0.5, 0.5, f"Left out: {panel}.", ha="center", size=9, transform=axes.transAxes)
            continue
        for label, indices in group_indices_by_name(panel[1]).items():
            entry = entries[label]
            (handles[label],) = axes.plot(
                *panel[0][indices].T, entry.marker, color=entry.color, ms=4.5, mew=0, alpha=0.8
            )
    if 0 < len(handles) <= _MAX_LEGEND_ENTRY_COUNT:
        figure.legend(handles.values(), map(_format_text, handles), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _convert_to_points(estimates: Sequence[Estimate]) -> tuple[FloatArray, FloatArray]:
    """Return the values in percent, and the distances to both ends of their intervals, which are NaN without one."""
    values, lows, highs = (
        100 * np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates], float).T
    )
    return values, np.maximum([values - lows, highs - values], 0)


def _style_axes(axes: Axes, title: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(_format_text(title), loc="left", weight="bold", size=11)


def _format_text(text: str) -> str:
    return escape_unprintable(text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…")
