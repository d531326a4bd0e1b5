"""Render the report's charts as data URIs. Users' text goes in the HTML legends, never in an image."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from hearabouts.text import encode_data_uri
from hearabouts.types import FloatArray

# Okabe and Ito's palette for colour-blind readers, without its pale yellow. Markers distinguish repeated colours.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#222222")
EVIDENCE_COLORMAP = "RdBu_r"
_MARKERS = (("o", "●"), ("^", "▲"), ("s", "■"), ("D", "◆"), ("v", "▼"), ("P", "✚"), ("X", "✖"), ("*", "★"))
_GRAY = "#5b6470"
_MAX_UNNUMBERED_SERIES_COUNT = 14
_TICK_LABELS_BY_HZ = {100: "100", 300: "300", 1e3: "1k", 3e3: "3k", 1e4: "10k"}


@dataclass(frozen=True)
class LegendEntry:
    name: str
    color: str
    marker: str
    glyph: str


@dataclass(frozen=True)
class Chart:
    uri: str
    legend: Sequence[LegendEntry] = ()


def build_legend(names: Sequence[str]) -> list[LegendEntry]:
    return [
        LegendEntry(name, COLORS[index % len(COLORS)], *_MARKERS[index % len(_MARKERS)])
        for index, name in enumerate(names)
    ]


def _create_axes(height_inches: float = 3.3) -> Axes:
    axes = Figure((4.4, height_inches), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_GRAY)
    axes.tick_params(which="both", colors=_GRAY)
    return axes


def _render_svg(axes: Axes) -> str:
    buffer = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": "hearabouts"}):
        axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return encode_data_uri("image/svg+xml", buffer.getvalue())


def plot_points(points: FloatArray, indices_by_name: dict[str, list[int]]) -> Chart:
    """Return a scatter plot of `points`, shaped (clips, 2), with a series for each entry of `indices_by_name`."""
    axes, is_numbered = _create_axes(4.0), len(indices_by_name) > _MAX_UNNUMBERED_SERIES_COUNT
    legend = build_legend(
        [f"{name} ({number})" if is_numbered else name for number, name in enumerate(indices_by_name, 1)]
    )
    size = float(np.clip(110 / len(points) ** 0.5, 3, 7))
    text_positions: list[FloatArray] = []  # A number that would overlap another is omitted.
    for number, (entry, indices) in enumerate(zip(legend, indices_by_name.values(), strict=True), 1):
        axes.plot(*points[indices].T, entry.marker, color=entry.color, markersize=size, markeredgewidth=0, alpha=0.8)
        center = np.median(points[indices], axis=0)
        distances = (np.abs((center - position) / np.ptp(points, axis=0)).max() for position in text_positions)
        if is_numbered and all(distance > 0.05 for distance in distances):
            text_positions.append(center)
            x, y = center
            outline = [withStroke(linewidth=2.5, foreground="white")]
            axes.text(x, y, str(number), ha="center", va="center", size=9, weight="bold", path_effects=outline)
    axes.set_axis_off()
    axes.set_position((0, 0, 1, 1))
    return Chart(_render_svg(axes), legend)


def plot_reliability(confidence: FloatArray, accuracy: FloatArray, clip_fractions: FloatArray) -> Chart:
    """Return a reliability diagram with a point for each bin, whose area grows with `clip_fractions`."""
    axes = _create_axes()
    axes.plot([0, 1], [0, 1], "--", color=_GRAY, linewidth=1)
    axes.plot(confidence, accuracy, color=COLORS[0], linewidth=1.2)
    axes.scatter(confidence, accuracy, 12 + 400 * clip_fractions, color=COLORS[0], clip_on=False)
    axes.set(xlim=(0, 1.03), ylim=(0, 1.03), xlabel="Confidence", ylabel="Accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return Chart(_render_svg(axes))


def plot_coverage(clip_fractions: FloatArray, accuracy: FloatArray) -> Chart:
    """Return a plot of the `accuracy` on the most confident clips against their `clip_fractions`."""
    axes = _create_axes()
    axes.plot(clip_fractions, accuracy, color=COLORS[0], linewidth=1.5, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(min(float(accuracy.min()), 0.9) - 0.02, 1), xlabel="Clips answered", ylabel="Accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return Chart(_render_svg(axes))


def plot_duration_curve(points: Sequence[tuple[float, float]]) -> Chart:
    """Return a plot of (seconds, accuracy) `points`."""
    axes, (durations, accuracies) = _create_axes(), zip(*points, strict=True)
    axes.semilogx(durations, accuracies, "o-", color=COLORS[0], linewidth=1.5, markersize=5, clip_on=False)
    axes.set_xticks(durations, [f"{seconds:g}" for seconds in durations])
    axes.minorticks_off()
    axes.set(ylim=(0, 1), xlabel="Seconds of sound", ylabel="Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return Chart(_render_svg(axes))


def plot_spectra(frequencies_hz: FloatArray, decibels_by_name: dict[str, FloatArray]) -> Chart:
    axes, legend = _create_axes(), build_legend(list(decibels_by_name))
    for index, (entry, decibels) in enumerate(zip(legend, decibels_by_name.values(), strict=True)):
        marker_spacing = (0.02 * index, 0.2)
        axes.semilogx(
            frequencies_hz, decibels, color=entry.color, marker=entry.marker, markevery=marker_spacing, ms=5, lw=1.3
        )
    ticks = {hz: label for hz, label in _TICK_LABELS_BY_HZ.items() if hz < frequencies_hz[-1]}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Frequency (Hz)", ylabel="Level (dB)", ylim=(max(axes.get_ylim()[0], -90), 3))
    return Chart(_render_svg(axes), legend)


def plot_curves(points_by_name: dict[str, list[tuple[float, float]]], is_fraction: bool) -> Chart:
    """Return a line of (epoch, value) points for each name. A single line needs no legend."""
    axes, legend = _create_axes(2.3), build_legend(list(points_by_name))
    for index, (entry, points) in enumerate(zip(legend, points_by_name.values(), strict=True)):
        marker, marker_interval = entry.marker * (len(legend) > 1), len(points) // 6 + 1
        markevery = (index % marker_interval, marker_interval)
        axes.plot(*zip(*points, strict=True), color=entry.color, marker=marker, markevery=markevery, ms=4, lw=1.3)
    axes.set(xlabel="Epoch", ylim=(min(axes.dataLim.ymin, 0), 1.05 * axes.dataLim.ymax or 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if is_fraction:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return Chart(_render_svg(axes), legend if len(legend) > 1 else ())


def render_evidence(values: FloatArray, limit: float) -> str:
    """Return `values`, shaped (columns, band groups), as the data URI of a PNG image that is white at 0."""
    buffer = io.BytesIO()
    imsave(buffer, values.T, -limit, limit, EVIDENCE_COLORMAP, "png", "lower")
    return encode_data_uri("image/png", buffer.getvalue())
