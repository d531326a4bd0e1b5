import logging
from collections import Counter
from copy import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_noise, write_audio
from sklearn.metrics import adjusted_rand_score

from hearabouts.data import signatures
from hearabouts.data.dataset import Clip, Dataset
from hearabouts.data.grouping import infer_groups
from hearabouts.data.layouts import load_dataset
from hearabouts.data.splits import compute_group_ids, ensure_test_split
from hearabouts.errors import DataError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import load_or_compute_features
from hearabouts.frontend.settings import FrontEnd
from hearabouts.training.recipes.builtin import RECIPES
from hearabouts.training.training_data import prepare_training_data

SAMPLE_RATE, RECORDING_COUNT, SEGMENT_COUNT = 8000, 16, 3
RECORDING_IDS = np.repeat(range(RECORDING_COUNT), SEGMENT_COUNT)


def format_timestamp(**offset):
    return f"{datetime(2026, 3, 1, 6, tzinfo=UTC) + timedelta(**offset):%Y%m%d_%H%M%S}.WAV"


NAMING_SCHEMES = {
    "counter": lambda recording, segment: f"{'abcdefghijklmnop'[recording]}walk-{segment}.wav",
    "two counters": lambda recording, segment: f"rec{recording}_part{segment}.wav",
    "letter": lambda recording, segment: f"1-1000{recording}-{'ABC'[segment]}-14.wav",
    "leading counter": lambda recording, segment: f"{segment}_site{recording}.wav",
    "subdirectory": lambda recording, segment: f"site{recording}/{segment}.wav",
    "consecutive times": lambda recording, segment: format_timestamp(days=recording, minutes=segment),
    "session times": lambda recording, segment: format_timestamp(days=recording, minutes=10 * segment),
    "sequence": lambda recording, segment: f"{SEGMENT_COUNT * recording + segment:04}.wav",
    "hash": lambda recording, segment: f"{np.random.default_rng([recording, segment]).bytes(8).hex()}.wav",
}


def generate_excerpts(spectrum_seed, count):
    """Return `count` independent one-second noise clips with one random spectrum."""
    rng = np.random.default_rng(spectrum_seed)
    gains = 10 ** (
        np.interp(np.arange(SAMPLE_RATE // 2 + 1), np.linspace(0, SAMPLE_RATE // 2, 12), rng.normal(0, 9, 12)) / 20
    )
    return np.fft.irfft(np.fft.rfft(rng.normal(0, 0.01, (count, SAMPLE_RATE))) * gains)


@pytest.fixture(scope="module")
def recording_paths(tmp_path_factory):
    """A directory for each of two labels, which alternate between the recordings."""
    directory = tmp_path_factory.mktemp("recordings")
    return [
        write_audio(directory / "ab"[recording % 2] / NAMING_SCHEMES["hash"](recording, segment), samples, SAMPLE_RATE)
        for recording in range(RECORDING_COUNT)
        for segment, samples in enumerate(generate_excerpts(recording, SEGMENT_COUNT))
    ]


@pytest.fixture(scope="module")
def recording_features(recording_paths):
    return [load_or_compute_features(path, FrontEnd(), Job()) for path in recording_paths]


@pytest.fixture(scope="module")
def homogeneous_features(tmp_path_factory):
    """Independent clips of two alternating classes, each with one spectrum."""
    directory = tmp_path_factory.mktemp("homogeneous")
    excerpts = np.stack([generate_excerpts(seed, 12) for seed in range(2)], axis=1).reshape(-1, SAMPLE_RATE)
    return [
        load_or_compute_features(write_audio(directory / f"{index}.wav", samples, SAMPLE_RATE), FrontEnd(), Job())
        for index, samples in enumerate(excerpts)
    ]


def name_clips(features, names, label_ids):
    clips = [
        Clip(Path("ab"[label_id % 2], name), name, "ab"[label_id % 2])
        for name, label_id in zip(names, label_ids, strict=True)
    ]
    return dict(zip(clips, features, strict=True))


def name_recordings(features, scheme):
    names = [NAMING_SCHEMES[scheme](*divmod(index, SEGMENT_COUNT)) for index in range(len(features))]
    return name_clips(features, names, RECORDING_IDS)


def infer_group_ids(features):
    return compute_group_ids(list(features), infer_groups(features, Job()).links)


@pytest.mark.parametrize("scheme", NAMING_SCHEMES)
def test_infer_groups_recovers_recordings(recording_features, scheme):
    assert adjusted_rand_score(RECORDING_IDS, infer_group_ids(name_recordings(recording_features, scheme))) > 0.9


def test_infer_groups_recovers_recordings_across_cells(recording_features, monkeypatch):
    monkeypatch.setattr(signatures, "_MAX_CELL_SIZE", 30)
    assert adjusted_rand_score(RECORDING_IDS, infer_group_ids(name_recordings(recording_features, "hash"))) > 0.9


@pytest.mark.parametrize("frontend", [FrontEnd(bands=20), FrontEnd(8000, bands=128, spectrum="magnitude")])
def test_infer_groups_accepts_any_frontend(recording_paths, frontend):
    features = name_recordings([load_or_compute_features(path, frontend, Job()) for path in recording_paths], "hash")
    assert adjusted_rand_score(RECORDING_IDS, infer_group_ids(features)) > 0.8


@pytest.mark.parametrize(
    "format_name",
    [
        lambda index: f"rain-{index}.wav",
        lambda index: f"batch{index // 8}/clip_{index:03}.wav",
        lambda index: f"take{index // 6}_{index % 6}.wav",
        lambda index: format_timestamp(minutes=15 * index),
    ],
)
def test_infer_groups_does_not_link_independent_clips(recording_features, homogeneous_features, format_name):
    for features in (recording_features[::SEGMENT_COUNT], homogeneous_features):
        indices = range(len(features))
        assert not infer_groups(name_clips(features, map(format_name, indices), indices), Job()).links


def test_infer_groups_names_classes_that_could_be_one_recording(homogeneous_features):
    features = name_clips(homogeneous_features, [f"walk-{index}.wav" for index in range(24)], range(24))
    assert "the files of a, b all sound alike" in infer_groups(features, Job()).summary


def test_infer_groups_splits_a_continuous_schedule_into_half_days(homogeneous_features):
    names = [format_timestamp(minutes=2 * index) for index in range(1080)]
    features = name_clips(homogeneous_features[:1] * len(names), names, [0] * len(names))
    assert Counter(infer_group_ids(features)) == {0: 360, 1: 360, 2: 360}


def test_infer_groups_skips_clips_with_a_group(recording_features):
    features = name_recordings(recording_features, "counter")
    inferred = infer_groups(
        {replace(clip, group=clip.name): clip_features for clip, clip_features in features.items()}, Job()
    )
    assert (inferred.links, inferred.summary) == ([], None)


def test_held_out_splits_keep_inferred_groups_together(recording_paths, caplog):
    recording_ids = dict(zip(recording_paths, RECORDING_IDS, strict=True))

    def assert_disjoint(held_out_clips, clips):
        other_ids = {recording_ids[clip.file] for clip in clips if clip not in held_out_clips}
        assert held_out_clips
        assert not other_ids & {recording_ids[clip.file] for clip in held_out_clips}

    dataset = load_dataset(recording_paths[0].parents[1])
    with caplog.at_level(logging.INFO, "hearabouts"):
        split_dataset = ensure_test_split(dataset, Job())
        calibration_clips = prepare_training_data(split_dataset, None, RECIPES["default"], 0, Job()).calibration
    assert sum(message.startswith("Inferred 16 groups for 48 clips") for message in caplog.messages) == 1
    assert_disjoint(split_dataset.own_split.test, split_dataset.clips)
    assert_disjoint(calibration_clips, split_dataset.clips)
    training_data = prepare_training_data(dataset, None, RECIPES["default"], 0, Job())
    assert_disjoint(training_data.calibration, dataset.clips)

    clips = training_data.calibration  # Their number of groups weights the calibration against its prior.
    assert len(set(compute_group_ids(clips, training_data.links))) == len({recording_ids[clip.file] for clip in clips})


def test_ensure_test_split_rejects_one_continuous_recording_for_each_label(tmp_path):
    for index in range(6):
        write_audio(tmp_path / "ab"[index % 2] / format_timestamp(seconds=index // 2), generate_noise(seed=index))
    with pytest.raises(DataError, match="too few separate recordings"):
        ensure_test_split(load_dataset(tmp_path), Job())


def test_ensure_test_split_keeps_segments_of_real_recordings_together(reference_directory):
    clips = [
        clip for clip in load_dataset(reference_directory / "scenes/meta.csv").clips if clip.label == "beach_waves"
    ]
    true_groups = {clip.file: clip.group for clip in clips}
    split = ensure_test_split(
        Dataset(reference_directory, tuple(replace(clip, group="") for clip in clips)), Job()
    ).own_split
    assert not {true_groups[clip.file] for clip in split.test} & {true_groups[clip.file] for clip in split.train}


def test_infer_groups_does_not_merge_directories_of_unlabeled_clips(homogeneous_features):
    features = name_clips(homogeneous_features, [f"{index}.wav" for index in range(24)], range(24))
    assert not infer_groups(
        {replace(clip, label=None): clip_features for clip, clip_features in features.items()}, Job()
    ).links
