"""Which bands and times support a label, from its log-odds when patches of a window are occluded."""

from functools import lru_cache
from itertools import batched, pairwise, product

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import logsumexp

from hearabouts.execution.job import Job
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.frontend.settings import FrontEnd
from hearabouts.frontend.windows import compute_nonsilent_mask, repeat_pad_frames
from hearabouts.inference.predictor import BATCH_SIZE, Predictor
from hearabouts.types import Energies, FloatArray

BAND_PATCH_COUNT, TIME_PATCH_COUNT = 8, 4
_SMOOTHING_FRACTION = 0.4  # of the bands


def compute_evidence(
    predictor: Predictor, energies: Energies, class_index: int, job: Job, time_patch_count: int = TIME_PATCH_COUNT
) -> FloatArray:
    """Return, shaped (`time_patch_count`, `BAND_PATCH_COUNT`), each patch's evidence for a class in one window.

    An occluded patch is steady noise at the window's smoothed background level, so it lacks both events and spectral
    peaks. Silence or attenuation would cut a hole, to which a network responds wherever it is. Negative evidence is
    against the class.

    The result is the mean of two effects: occluding only that patch, and occluding all others. The first alone misses a
    sound that continues in other patches.
    """
    card, is_nonsilent = predictor.card, compute_nonsilent_mask(energies)
    if not is_nonsilent.any():
        return np.zeros((time_patch_count, BAND_PATCH_COUNT))
    spectrum = np.median(energies[is_nonsilent], axis=0)
    smoothed_spectrum = median_filter(spectrum, int(_SMOOTHING_FRACTION * len(spectrum)) | 1, mode="nearest")
    noise = _generate_unit_noise(card.frontend, card.windowing.frames)[: len(energies)]
    background = np.minimum(spectrum, smoothed_spectrum) * noise * is_nonsilent[:, None]
    frame_ranges, band_ranges = (
        [slice(*bounds) for bounds in pairwise(np.linspace(0, size, count + 1).round().astype(int))]
        for size, count in zip(energies.shape, (time_patch_count, BAND_PATCH_COUNT), strict=True)
    )

    def measure_gains(base: Energies, replacement: Energies) -> FloatArray:
        """Return the change in the class's log-odds when each patch of `base` is taken from `replacement`."""

        def build_window(patch: tuple[slice, slice]) -> Energies:
            window = base.astype(np.float32)
            window[patch] = replacement[patch]
            return repeat_pad_frames(
                window if card.windowing.keep_silence else window[is_nonsilent], card.windowing.frames
            )

        patches, log_odds = [(slice(0), slice(0)), *product(frame_ranges, band_ranges)], []
        for batch in job.iter_until_cancelled(batched(map(build_window, patches), BATCH_SIZE, strict=False)):
            _, logits, _, _ = predictor.compute_outputs(np.stack(batch))
            # The classes of a multi-label model do not compete, so its logits are already log-odds.
            other_logits = 0 if card.is_multi_label else logsumexp(np.delete(logits, class_index, axis=1), axis=1)
            log_odds += list(logits[:, class_index] - other_logits)
        return (np.array(log_odds[1:]) - log_odds[0]).reshape(time_patch_count, BAND_PATCH_COUNT)

    return (measure_gains(background, energies) - measure_gains(energies, background)) / 2


@lru_cache(4)
def _generate_unit_noise(frontend: FrontEnd, frame_count: int) -> Energies:
    """Return the energies of white noise, divided by each band's median."""
    samples = np.random.default_rng(0).standard_normal(frame_count * frontend.hop_size, np.float32)
    energies = np.concatenate(list(iter_mel_energies([samples], frontend)))
    return energies / np.median(energies, axis=0).clip(min=1e-30)
