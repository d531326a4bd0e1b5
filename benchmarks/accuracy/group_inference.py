"""Measure inferred groups against true ones, for several ways of naming the files.

    python -m benchmarks.accuracy.group_inference MANIFEST [--subset tuning|test|all] [--recipe NAME]

The manifest needs a `group` column, which is hidden from the inference. The thresholds were chosen on the `tuning`
half of the groups. `leaked` is the fraction of held-out clips that share a true group with a training clip. `random`
is the accuracy of a nearest-neighbour classifier on four labels drawn at random for each true group; chance is 25 %.
"""

import argparse
import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.cluster import pair_confusion_matrix

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.data.features import load_features
from hearabouts.data.grouping import infer_groups
from hearabouts.data.splits import compute_group_ids, split_by_group
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features

type Links = list[tuple[Clip, Clip]]

SEED_COUNT = 10
START_TIME = datetime(2026, 3, 1, 6, tzinfo=UTC)
NAMING_SCHEMES = {
    "as published": lambda clip, **_: clip.file.name,
    "rec3_part2": lambda recording, clip_number, **_: f"rec{recording}_part{clip_number}.wav",
    "subdirectories": lambda recording, clip_number, **_: f"site{recording}/{clip_number}.wav",
    "timestamps": lambda recording, clip_number, **_: (
        f"{START_TIME + timedelta(recording, 60 * clip_number):%Y%m%d_%H%M%S}.WAV"
    ),
    "0001.wav": lambda index, **_: f"{index:04}.wav",
    "hashes": lambda clip, **_: f"{hashlib.sha256(clip.file.name.encode()).hexdigest()[:12]}.wav",
}


def rename_clips(clips: Iterable[Clip], scheme: str, labels: Sequence[str]) -> list[Clip]:
    """Return the clips without groups, in one directory for each of `labels`."""
    recording_indices, clip_counts, renamed_clips = {}, Counter(), []
    for index, (clip, label) in enumerate(zip(clips, labels, strict=True)):
        clip_counts[clip.group] += 1
        recording = recording_indices.setdefault(clip.group, len(recording_indices))
        name = NAMING_SCHEMES[scheme](clip=clip, index=index, recording=recording, clip_number=clip_counts[clip.group])
        renamed_clips.append(replace(clip, file=Path(label, name), label=label, group="", device="unknown"))
    return renamed_clips


def compute_test_mask(clips: Sequence[Clip], links: Links, seed: int) -> np.ndarray:
    held_out_clips = set(split_by_group(clips, 0.25, seed, links)[1])
    return np.array([clip in held_out_clips for clip in clips])


def measure_scheme(features: dict[Clip, Features], scheme: str, spectra: np.ndarray) -> None:
    true_groups = np.unique([clip.group for clip in features], return_inverse=True)[1]

    def infer_links(labels: Sequence[str]) -> tuple[list[Clip], Links]:
        clips = rename_clips(features, scheme, labels)
        return clips, infer_groups(dict(zip(clips, features.values(), strict=True)), Job()).links

    clips, links = infer_links([clip.label for clip in features])
    group_ids = compute_group_ids(clips, links)
    (_, false_positives), (false_negatives, true_positives) = pair_confusion_matrix(true_groups, group_ids)
    leaked_fractions, accuracies = [], []
    for seed in range(SEED_COUNT):
        is_test = compute_test_mask(clips, links, seed)
        leaked_fractions.append(np.isin(true_groups[is_test], true_groups[~is_test]).mean())
        labels = np.random.default_rng(seed).permutation(np.resize(list("abcd"), true_groups.max() + 1))[true_groups]
        is_test = compute_test_mask(*infer_links(labels.tolist()), seed)
        nearest_indices = cdist(spectra[is_test], spectra[~is_test]).argmin(axis=1)
        accuracies.append(np.mean(labels[~is_test][nearest_indices] == labels[is_test]))
    print(
        f"{scheme:15} groups {len(set(group_ids)):4}  largest {max(Counter(group_ids).values()):3}"
        f"  precision {true_positives / max(1, true_positives + false_positives):4.0%}"
        f"  recall {true_positives / max(1, true_positives + false_negatives):4.0%}"
        f"  leaked {np.mean(leaked_fractions):4.0%}  random {np.mean(accuracies):4.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--subset", choices=["tuning", "test", "all"], default="test")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--clip-seconds", type=float, default=np.inf, help="truncate each clip to this duration")
    parser.add_argument("--independent", action="store_true", help="keep one clip of each group")
    args = parser.parse_args()
    clips = sorted(hearabouts.load_dataset(args.manifest).clips, key=lambda clip: clip.group)
    if args.subset != "all":
        clips = [clip for clip in clips if zlib.crc32(clip.group.encode()) % 2 == (args.subset == "test")]
    if args.independent:
        clips = list({clip.group: clip for clip in clips}.values())
    with Job() as job:
        file_features, _ = load_features(clips, hearabouts.load_recipe(args.recipe).frontend, job)
        features = {clip: file_features[clip].slice_time(0, args.clip_seconds) for clip in file_features}
        spectra = np.array([np.log(excerpt.read() + 1e-10).mean(axis=0) for excerpt in features.values()])
        print(f"{len(features)} clips in {len({clip.group for clip in features})} groups")
        for scheme in NAMING_SCHEMES:
            measure_scheme(features, scheme, spectra)


if __name__ == "__main__":
    main()
