from copy import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import write_audio, write_manifest_rows

import hearabouts
from hearabouts.data.synthetic import generate_ambience
from hearabouts.inference import rescoring
from hearabouts.inference.predictor import Predictor
from hearabouts.inference.timeline import iter_timeline_segments

SAMPLE_RATE = 16_000


@pytest.fixture(scope="module")
def starter_model():
    return hearabouts.load("starter")


@pytest.fixture(scope="module")
def mixed_samples():
    rng = np.random.default_rng(0)
    return np.concatenate(
        [generate_ambience(scene, 6.3, SAMPLE_RATE, rng) for scene in ("park", "street", "rain", "cafe")]
    )


@pytest.mark.parametrize("seconds", [0.6, 7.7, 25])
def test_timeline_single_segment_equals_predict(starter_model, mixed_samples, seconds):
    samples = mixed_samples[: round(seconds * SAMPLE_RATE)]
    expected = starter_model.predict(samples, SAMPLE_RATE)
    assert list(starter_model.timeline(samples, SAMPLE_RATE, smoothing=1000)) == [expected]


@pytest.mark.parametrize(("hop", "keep_silence"), [(250, False), (100, False), (250, True)])
def test_timeline_single_segment_longer_than_buffer_equals_clip(starter_model, monkeypatch, hop, keep_silence):
    monkeypatch.setattr(rescoring, "_MAX_BUFFER_BYTES", 100_000)
    windowing = replace(starter_model.card.windowing, hop=hop, keep_silence=keep_silence)
    predictor = Predictor(replace(starter_model.artifacts, card=replace(starter_model.card, windowing=windowing)))
    energies = np.random.default_rng(0).exponential(size=(3333, 64)).astype(np.float32)
    energies[700:720] = 0
    (segment,) = iter_timeline_segments(predictor, np.array_split(energies, 17), smoothing=1000)
    np.testing.assert_array_equal(segment.output.probabilities, predictor.predict_clip([energies]).probabilities)


def test_timeline_segments_equal_predictions_of_their_time_ranges_without_transitions(
    starter_model, mixed_samples, tmp_path
):
    path = write_audio(tmp_path / "a.wav", mixed_samples)
    timeline = list(starter_model.timeline(path, closed_set=True))
    assert len(timeline) > 2
    assert all(first.label != second.label and first.end == second.start for first, second in pairwise(timeline))
    rows = [{"file": "a.wav", "start": segment.start + 1, "end": segment.end - 1} for segment in timeline]
    rows[0]["start"], rows[-1]["end"] = 0, timeline[-1].end
    predictions = starter_model.predict_files(write_manifest_rows(tmp_path / "segments.csv", rows))
    assert [prediction.probabilities for prediction in predictions] == [segment.probabilities for segment in timeline]
