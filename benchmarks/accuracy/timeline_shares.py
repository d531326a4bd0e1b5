"""Measure each scene's share of a timeline in which two scenes alternate, and the segments of a steady scene.

    python -m benchmarks.accuracy.timeline_shares DATA FOLD=MODEL...

Each model must have been trained on that fold of DATA. The sound is that fold's test recordings on unseen devices.
"""

import sys
from collections import defaultdict
from itertools import permutations

import numpy as np

import hearabouts
from benchmarks.common.audio import read_mono
from benchmarks.common.measurement import print_row
from hearabouts.evaluation.labeled_predictions import is_unseen

SECONDS, PAIRS_PER_FOLD = 180, 10
FADE_SECONDS_BY_TITLE = {"Cuts": 0, "Crossfades of 2 s": 2}


def loop_clips(clips: list[np.ndarray], sample_rate: int) -> np.ndarray:
    """Repeat `clips` for `SECONDS` at unit RMS, with crossfades of half a second."""
    fade = np.sin(np.linspace(0, np.pi / 2, sample_rate // 2, dtype=np.float32))
    samples, start, index = np.zeros((SECONDS + 20) * sample_rate, np.float32), 0, 0
    while start < SECONDS * sample_rate:
        clip = clips[index % len(clips)]
        envelope = np.concatenate([fade, np.ones(len(clip) - 2 * len(fade), np.float32), fade[::-1]])
        samples[start : start + len(clip)] += clip * envelope
        start, index = start + len(clip) - len(fade), index + 1
    return samples[: SECONDS * sample_rate] / samples.std()


def measure_share_error(
    model: hearabouts.Model, pair: list[tuple[str, np.ndarray]], fade_seconds: int, rng: np.random.Generator
) -> float:
    """Return the larger error of the two scenes' shares, in points. Their levels differ by up to 10 dB."""
    sample_rate, ends = model.card.frontend.sample_rate, rng.uniform(5, 30, SECONDS // 5).cumsum()
    times = np.arange(SECONDS * sample_rate) / sample_rate
    knots = (ends[:, None] + np.array([-0.5, 0.5]) * max(fade_seconds, 1e-4)).ravel()
    weight = np.interp(times, knots, (np.arange(len(knots)) + 1) // 2 % 2)
    (first_label, first), (second_label, second) = pair
    samples = first * np.sqrt(1 - weight) + second * np.sqrt(weight) * 10 ** (rng.uniform(-10, 10) / 20)
    shares = defaultdict(float)
    for segment in model.timeline(0.02 * samples, sample_rate):
        shares[segment.label] += (segment.end - segment.start) / SECONDS
    return 100 * max(abs(shares[first_label] - (1 - weight.mean())), abs(shares[second_label] - weight.mean()))


def main(data: str, *entries: str) -> None:
    dataset, rng = hearabouts.load_dataset(data), np.random.default_rng(0)
    errors, segment_counts = defaultdict(list), []
    for fold, model_path in (entry.split("=", 1) for entry in entries):
        model, clips_by_recording = hearabouts.load(model_path), defaultdict(list)
        sample_rate, recordings_by_device = model.card.frontend.sample_rate, defaultdict(list)
        for clip in dataset.split(fold).test:
            if is_unseen(clip.device, model.card.devices):
                clips_by_recording[clip.label, clip.group, clip.device].append(read_mono(clip.file, sample_rate))
        for (label, _, device), clips in clips_by_recording.items():
            if len(clips) > 1:
                samples = 0.02 * loop_clips(clips, sample_rate)[: 10 * len(clips) * sample_rate]
                segment_counts.append(len(list(model.timeline(samples, sample_rate))))
                if model.predict(samples, sample_rate).label == label:  # A misclassified scene has no share to find.
                    recordings_by_device[device].append((label, clips))
        pairs = [
            pair
            for items in recordings_by_device.values()
            for pair in permutations(items, 2)
            if pair[0][0] != pair[1][0]
        ]
        for index in rng.permutation(len(pairs))[:PAIRS_PER_FOLD]:
            pair = [(label, loop_clips(clips, sample_rate)) for label, clips in pairs[index]]
            for title, fade_seconds in FADE_SECONDS_BY_TITLE.items():
                errors[title].append(measure_share_error(model, pair, fade_seconds, rng))
    print_row("Changes", "Timelines", "Median error", "Mean error", "Within 5 points")
    for title, values in errors.items():
        print_row(
            title,
            len(values),
            f"{np.median(values):.1f}",
            f"{np.mean(values):.1f}",
            f"{np.mean(np.less_equal(values, 5)):.0%}",
        )
    print(
        f"Of {len(segment_counts)} recordings of one scene, {np.mean(np.equal(segment_counts, 1)):.0%} are one segment."
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
