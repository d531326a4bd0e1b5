"""Mel energies, windowing and the feature cache."""

import os
from pathlib import Path

import librosa
import numpy as np
import pytest
import soxr
from helpers import generate_noise, write_audio
from hypothesis import given
from hypothesis import strategies as st

from hearabouts.audio.recording import open_array
from hearabouts.audio.resampling import resample_blocks
from hearabouts.execution.job import Job
from hearabouts.frontend import cache
from hearabouts.frontend.cache import load_or_compute_features
from hearabouts.frontend.mel import MelStream, iter_mel_energies
from hearabouts.frontend.settings import FrontEnd
from hearabouts.frontend.windows import iter_weighted_batches, iter_windows
from hearabouts.training.recipes.builtin import RECIPES

pytestmark = pytest.mark.usefixtures("unmuted_tones")

FRONT_ENDS = list(dict.fromkeys(recipe.frontend for recipe in RECIPES.values()))


def compute_energies(blocks, frontend):
    return np.concatenate(list(iter_mel_energies(blocks, frontend)))


@pytest.mark.parametrize("frontend", FRONT_ENDS, ids=lambda frontend: str(frontend.bands))
def test_iter_mel_energies_matches_librosa(frontend):
    samples = generate_noise(2, frontend.sample_rate)
    expected = librosa.feature.melspectrogram(
        y=samples - frontend.pre_emphasis * np.concatenate([[0], samples[:-1]]),
        sr=frontend.sample_rate,
        n_fft=frontend.fft_size,
        win_length=frontend.window_size,
        hop_length=frontend.hop_size,
        window=frontend.window,
        pad_mode="constant" if frontend.padding == "zeros" else "reflect",
        power=2 if frontend.spectrum == "power" else 1,
        n_mels=frontend.bands,
        fmin=frontend.lowest_hz,
        fmax=frontend.highest_hz or None,
        htk=frontend.mel_scale == "htk",
        norm="slaney" if frontend.equal_area else None,
    )
    np.testing.assert_allclose(compute_energies([samples], frontend), expected.T[:-1], rtol=2e-3)


@pytest.mark.parametrize("sample_rate", [44_100, 48_000, 96_000])
@pytest.mark.parametrize("frontend", FRONT_ENDS, ids=lambda frontend: str(frontend.bands))
def test_mel_stream_at_source_sample_rate_matches_resampling(frontend, sample_rate):
    samples = generate_noise(2, sample_rate)
    samples[:sample_rate] -= samples[:sample_rate].mean()
    actual = np.concatenate(list(MelStream(open_array(samples, sample_rate), frontend, Job())))
    expected = compute_energies([soxr.resample(samples, sample_rate, frontend.sample_rate)], frontend)
    error = np.abs(actual - expected)[2:-2] / expected.mean(0).clip(min=1e-9)
    assert error[:, : -frontend.bands // 32].max() < 0.01
    assert error.mean(0).max() < 0.1  # The largest error is in the anti-aliasing filter's transition band.


def test_frontend_excessive_fft_cost_raises():
    with pytest.raises(ValueError, match="raise hop_size"):
        FrontEnd(192_000, fft_size=32_768, window_size=32_768, hop_size=32)


def test_iter_mel_energies_baseline_10_seconds_has_published_shape():
    assert compute_energies([generate_noise(10, 44_100)], RECIPES["baseline"].frontend).shape == (500, 40)


@given(st.integers(1, 9000), st.lists(st.integers(0, 9000), max_size=6), st.sampled_from(FRONT_ENDS))
def test_iter_mel_energies_is_independent_of_block_boundaries(sample_count, boundaries, frontend):
    samples = generate_noise()[:sample_count]
    expected = compute_energies([samples], frontend)
    assert len(expected) == -(-sample_count // frontend.hop_size)
    actual = compute_energies(np.split(samples, sorted(boundaries)), frontend)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-9)


@given(st.integers(1, 300), st.integers(10, 60), st.sampled_from([1, 2]), st.lists(st.integers(0, 300), max_size=5))
def test_iter_windows_covers_clip_without_padding(clip_length, window_length, hops_per_window, boundaries):
    clip = np.arange(1, clip_length + 1, dtype=np.float32)[:, None]
    hop = window_length // hops_per_window
    actual_starts, windows = zip(*iter_windows(np.split(clip, sorted(boundaries)), window_length, hop), strict=True)
    expected_starts = list(range(0, clip_length - window_length + 1, hop))
    if expected_starts and clip_length - window_length - expected_starts[-1] > window_length / 10:
        expected_starts.append(clip_length - window_length)
    expected = [clip[start : start + window_length, 0] for start in expected_starts] or [clip[:, 0]]
    np.testing.assert_array_equal(np.array(windows)[..., 0], expected)
    ((batch, _),) = iter_weighted_batches([clip], window_length, hop, keep_silence=False, batch_size=100)
    np.testing.assert_array_equal(
        batch[..., 0], expected if expected_starts else [np.arange(window_length) % clip_length + 1]
    )
    assert list(actual_starts) == (expected_starts or [0])


def test_load_or_compute_features_recomputes_only_changed_file(tmp_path, monkeypatch):
    decoded_paths, open_file = [], cache.open_file
    monkeypatch.setattr(cache, "open_file", lambda file: decoded_paths.append(file) or open_file(file))
    path = write_audio(tmp_path / "clip.wav")
    original_features = load_or_compute_features(path, FrontEnd(), Job())
    assert (load_or_compute_features(path, FrontEnd(), Job()), len(decoded_paths)) == (original_features, 1)

    status = path.stat()
    write_audio(tmp_path / "other.wav", seed=1).replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(load_or_compute_features(path, FrontEnd(), Job()).read(), original_features.read())


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda content: content[:100], lambda _: b"", lambda content: bytes(400) + content[400:]]
)
def test_load_or_compute_features_replaces_corrupt_entry(tmp_path, corrupt_bytes):
    path = write_audio(tmp_path / "clip.wav")
    features = load_or_compute_features(path, FrontEnd(), Job())
    expected, entry_path = features.read().copy(), Path(features.path)
    entry_path.write_bytes(corrupt_bytes(entry_path.read_bytes()))
    np.testing.assert_array_equal(load_or_compute_features(path, FrontEnd(), Job()).read(), expected)


@given(st.floats(20, 16_000), st.integers(200, 9000), st.lists(st.integers(0, 9000), max_size=5))
def test_short_filter_keeps_tone_whatever_the_block_boundaries(frequency, sample_count, boundaries):
    def generate_tone(count, sample_rate):
        return np.sin(2 * np.pi * frequency * np.arange(count) / sample_rate).astype(np.float32)

    blocks = np.split(generate_tone(sample_count, 44_100), sorted(boundaries))
    actual = np.concatenate(list(resample_blocks(blocks, 44_100, 42_000, 16_000)))
    expected = generate_tone(round(sample_count * 42_000 / 44_100), 42_000)
    np.testing.assert_allclose(actual[20:-20], expected[20:-20], atol=5e-6)
