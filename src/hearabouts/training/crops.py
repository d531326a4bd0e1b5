"""Random windows of examples: their indices, and their energies from the cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hearabouts.inference.card import Windowing
from hearabouts.training.examples import Example
from hearabouts.training.recipes.settings import Augmentation
from hearabouts.types import Energies, IntArray

SILENT_FRAME = -1
_PROBE_WINDOW_COUNT = 4


class CropIndices(NamedTuple):
    frames: IntArray
    """Shaped (examples, frames): indices into each example's features, or `SILENT_FRAME`."""
    bands: IntArray
    """Shaped (examples, bands)."""


def sample_crop_indices(
    nonsilent_masks: Sequence[NDArray[np.bool_]],
    band_count: int,
    windowing: Windowing,
    augmentation: Augmentation,
    rng: np.random.Generator,
) -> CropIndices:
    """Return a random window of each example, rolled, stretched and shifted as `augmentation` specifies."""
    max_octaves, max_shift, example_count = augmentation.time_stretch, augmentation.band_shift, len(nonsilent_masks)
    frames, shifts = np.empty((example_count, windowing.frames), int), np.zeros((example_count, 1), int)
    steps = np.arange(windowing.frames)
    sources: Iterator[IntArray] = (np.arange(len(mask)) for mask in nonsilent_masks)
    if not windowing.keep_silence:
        sources = (
            _iter_with_swapped_silence(nonsilent_masks, rng)
            if augmentation.swap_silence
            else map(np.flatnonzero, nonsilent_masks)
        )
    for index, (start_fraction, source) in enumerate(zip(rng.random(example_count), sources, strict=True)):
        offsets = (steps * 2 ** rng.uniform(-max_octaves, max_octaves)).astype(int) if max_octaves else steps
        start_count = len(source) if augmentation.time_roll else max(len(source) - offsets[-1], 1)
        frames[index] = source.take(int(start_fraction * start_count) + offsets, mode="wrap")
        if max_shift:
            shifts[index] = rng.integers(-max_shift, max_shift + 1)
    return CropIndices(frames, (np.arange(band_count) + shifts).clip(0, band_count - 1))


def _iter_with_swapped_silence(masks: Sequence[NDArray[np.bool_]], rng: np.random.Generator) -> Iterator[IntArray]:
    """Yield the frames of each example's sound, with the digital silence of the previous example instead of its own.

    A batch is in random order, so silence is then independent of the class. The network still learns to ignore long
    pauses, which prediction cannot skip where a device's noise or dither fills them.
    """
    for mask, previous_mask in zip(masks, [masks[-1], *masks[:-1]], strict=True):
        nonsilent_frames = np.flatnonzero(mask)
        if previous_mask.all():
            yield nonsilent_frames
        else:
            frame_count = int(previous_mask.sum())
            start = rng.integers(max(len(nonsilent_frames) - frame_count, 0) + 1)
            padded = np.full(len(previous_mask), SILENT_FRAME)
            padded[previous_mask] = nonsilent_frames.take(start + np.arange(frame_count), mode="wrap")
            yield padded


def sample_crops(
    examples: Sequence[Example], windowing: Windowing, augmentation: Augmentation, rng: np.random.Generator
) -> Energies:
    """Return the windows of `sample_crop_indices`, read from the cache."""
    band_count = examples[0].features.frontend.bands
    masks = [example.nonsilent_mask for example in examples]
    indices = sample_crop_indices(masks, band_count, windowing, augmentation, rng)
    crops = np.empty((len(examples), windowing.frames, band_count), np.float32)
    for crop, example, frames, bands in zip(crops, examples, *indices, strict=True):
        np.take(example.features.read(), frames, axis=0, mode="wrap", out=crop)
        if augmentation.band_shift:
            crop[:] = crop.take(bands, axis=1)
    crops[indices.frames == SILENT_FRAME] = 0
    return crops


def sample_probe_windows(examples: Sequence[Example], windowing: Windowing) -> Energies:
    """Return a few windows of `examples`, on which to verify an export or a GPU."""
    rng = np.random.default_rng(0)
    indices = rng.integers(len(examples), size=_PROBE_WINDOW_COUNT)
    return sample_crops([examples[index] for index in indices], windowing, Augmentation(), rng)
