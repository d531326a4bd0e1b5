from copy import replace

import numpy as np
import pytest
import soundfile
import soxr
from helpers import encode_audio, generate_noise, read_manifest_rows, write_audio, write_manifest_rows

import hearabouts
from hearabouts.data import fingerprints
from hearabouts.data.dataset import Clip
from hearabouts.data.features import load_features
from hearabouts.data.fingerprints import compute_training_fingerprints, find_fingerprinted_clips
from hearabouts.data.layouts import load_dataset
from hearabouts.data.synthetic import generate_ambience
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd

SAMPLE_RATE = 16_000


def make_clip(path, **fields):
    return Clip(path, path.name, **fields)


def fingerprint_clips(clips):
    return compute_training_fingerprints(load_features(clips, FrontEnd(), Job())[0], Job())


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    samples = generate_ambience("street", 8, SAMPLE_RATE, np.random.default_rng(0))
    return write_audio(tmp_path_factory.mktemp("recording") / "street.wav", samples)


def test_find_fingerprinted_clips_recognizes_transformed_audio(recording_path, tmp_path):
    samples, _ = soundfile.read(recording_path)
    paths = [
        write_audio(tmp_path / "8k.wav", soxr.resample(samples, SAMPLE_RATE, 8000), 8000),
        write_audio(tmp_path / "quiet.flac", samples / 10),
        encode_audio(tmp_path / "lossy.mp3", samples, SAMPLE_RATE, "mp3", "libmp3lame", 48_000),
        write_audio(tmp_path / "half-frame-cut.wav", samples[round(3.01 * SAMPLE_RATE) : 5 * SAMPLE_RATE]),
        write_audio(tmp_path / "embedded.wav", np.r_[generate_noise(90), samples]),
    ]
    clips = [*map(make_clip, paths), make_clip(recording_path, start=5.1, end=5.4)]
    other_clips = [make_clip(paths[-1], end=90), make_clip(write_audio(tmp_path / "short.wav", generate_noise(0.3)))]
    records, _ = fingerprint_clips([make_clip(recording_path)])
    assert find_fingerprinted_clips(clips + other_clips, records, Job()) == set(clips)


@pytest.mark.parametrize(("start", "end"), [(2, 5), (3, 3.3), (7.7, 8)])
def test_find_fingerprinted_clips_ignores_other_segments_of_the_file(recording_path, tmp_path, start, end):
    resampled_path = write_audio(
        tmp_path / "44k.wav", soxr.resample(soundfile.read(recording_path)[0], SAMPLE_RATE, 44_100), 44_100
    )
    records, _ = fingerprint_clips([make_clip(recording_path, start=start, end=end)])
    for path in (recording_path, resampled_path):
        overlapping_clips = {make_clip(path), make_clip(path, start=end - 0.3)}
        adjacent_clips = {make_clip(path, end=start), make_clip(path, start=end)}
        assert find_fingerprinted_clips(overlapping_clips | adjacent_clips, records, Job()) == overlapping_clips


def test_find_fingerprinted_clips_ignores_the_same_tone_in_other_noise(tmp_path):
    times = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    tone = 0.2 * np.sin(2 * np.pi * 1000 * times) * (1 + np.sin(2 * np.pi * 4 * times))
    clips = [
        make_clip(write_audio(tmp_path / f"{seed}.wav", tone + generate_noise(2, seed=seed) / 10)) for seed in range(12)
    ]
    assert find_fingerprinted_clips(clips, fingerprint_clips(clips[:6])[0], Job()) == set(clips[:6])


def test_compute_training_fingerprints_is_bounded_and_covers_every_clip(recording_path, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_TARGET_RECORD_COUNT", 2)
    clips = [make_clip(recording_path, start=start, end=start + 2) for start in range(0, 8, 2)]
    records, checksums = fingerprint_clips(
        [*clips, make_clip(write_audio(tmp_path / "short.wav", generate_noise(0.3)))]
    )
    assert (len(records), len(checksums)) == (16 * len(clips), 1)
    assert find_fingerprinted_clips(clips, records, Job()) == set(clips)


def test_evaluate_excludes_resampled_training_clips(model, scenes_manifest, tmp_path):
    rows = {
        split: [row for row in read_manifest_rows(scenes_manifest) if row["split"] == split][::10]
        for split in ("train", "test")
    }
    for index, row in enumerate(rows["train"]):
        samples, sample_rate = soundfile.read(row["file"])
        row.update(
            file=write_audio(tmp_path / f"{index}.wav", soxr.resample(samples, sample_rate, SAMPLE_RATE)), split="test"
        )

    def evaluate_rows(name, rows):
        return hearabouts.evaluate(model, write_manifest_rows(tmp_path / name, rows))

    mixed_evaluation, held_out_evaluation = (
        evaluate_rows("all.csv", rows["train"] + rows["test"]),
        evaluate_rows("test.csv", rows["test"]),
    )
    assert mixed_evaluation.notes == [
        "The model was trained on 6 of these 12 clips, which are left out; the figures are for the other 6."
    ]
    assert mixed_evaluation.to_dict() | {"notes": []} == held_out_evaluation.to_dict()
    training_evaluation = evaluate_rows("train.csv", [row | {"start": 0.5, "end": 1} for row in rows["train"]])
    assert training_evaluation.clips == 6
    assert "trained on 6 of these 6 clips, so the figures are too high" in training_evaluation.notes[0]
    assert training_evaluation.outcomes.dataset_title == "train.csv (training clips)"


def test_evaluate_uses_checksums_of_a_card_without_fingerprints(model, scenes_manifest, tmp_path):
    rows = [row | {"split": "test"} for row in read_manifest_rows(scenes_manifest)[:3]]
    manifest = write_manifest_rows(tmp_path / "clips.csv", rows)
    features, _ = load_features(load_dataset(manifest).clips[:1], model.card.frontend, Job())
    checksums = tuple(clip_features.content_digest for clip_features in features.values())
    card = replace(model.card, training_checksums=checksums, training_fingerprints=b"")
    assert hearabouts.evaluate(hearabouts.Model(replace(model.artifacts, card=card)), manifest).clips == 2
