import io
from copy import replace
from datetime import date, datetime

import numpy as np
import pytest
from helpers import encode_audio, generate_noise, write_audio

import hearabouts
from hearabouts.errors import AudioError, UsageError

SAMPLES = generate_noise()


@pytest.fixture(scope="module")
def starter_model():
    return hearabouts.load("starter")


def test_predict_batch_equals_predict_for_each_clip(starter_model):
    stack = np.stack([SAMPLES, np.cumsum(SAMPLES), 0 * SAMPLES])
    for clips in (stack, [generate_noise(0.5), np.stack([generate_noise(2), generate_noise(2, seed=1)], axis=1)], []):
        assert starter_model.predict_batch(clips, 16_000) == [starter_model.predict(clip, 16_000) for clip in clips]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_bytes_and_file_object_give_results_of_path(starter_model, tmp_path, is_compressed):
    path = tmp_path / "20260314_053000.wav"
    path = (
        encode_audio(path.with_suffix(".m4a"), SAMPLES, 16_000, "ipod", "aac") if is_compressed else write_audio(path)
    )
    content, expected = path.read_bytes(), replace(starter_model.predict(path), file=None)
    assert starter_model.predict(content) == expected
    assert starter_model.predict_batch([bytearray(content), io.BytesIO(content)]) == [expected] * 2
    np.testing.assert_array_equal(starter_model.embed(content), starter_model.embed(path))
    for method in (starter_model.timeline, starter_model.windows):
        with path.open("rb") as file:  # Its name gives the clock times, as the path does.
            assert list(method(file)) == [replace(prediction, file=None) for prediction in method(path)]
            assert not file.closed


def test_predict_buffer_with_sample_rate_reads_samples(starter_model):
    assert starter_model.predict(memoryview(SAMPLES), 16_000) == starter_model.predict(SAMPLES, 16_000)


def test_predict_batch_error_gives_clip_index(starter_model):
    with pytest.raises(AudioError, match=r"clips\[1\]: lasts only"):
        starter_model.predict_batch([SAMPLES, SAMPLES[:100]], 16_000)


def test_text_start_time_and_numpy_scalars_are_accepted(starter_model, tmp_path):
    options = {"start_time": "2026-03-14 05:30", "channel": np.int64(1), "smoothing": np.float32(4)}
    (segment,) = starter_model.predict_files(path := write_audio(tmp_path / "a.wav"), timeline=True, **options)
    assert segment.clock_end == datetime(2026, 3, 14, 5, 30, 1)
    assert list(starter_model.timeline(path, **options)) == [segment]


@pytest.mark.parametrize(
    ("method", "arguments", "options", "message"),
    [
        ("predict", [["a.wav", "b.wav"]], {}, "call predict_files"),
        ("predict", [None], {}, "got NoneType"),
        ("predict", [b"RIFF", 16_000], {}, "states its own"),
        ("predict", [[b"RIFF", b"RIFF"]], {}, "or else predict_batch"),
        ("predict_batch", [io.BytesIO(b"RIFF")], {}, "got BytesIO"),
        ("predict", [SAMPLES, 16_000], {"channel": "1"}, "channel must be an integer"),
        ("predict", [SAMPLES, 16_000], {"min_confidence": "0.8"}, "min_confidence must be"),
        ("embed", [SAMPLES, 16_000], {"channel": 1.5}, "channel must be an integer"),
        ("timeline", [SAMPLES, 16_000], {"start_time": "yesterday"}, "ISO 8601"),
        ("timeline", [SAMPLES, 16_000], {"start_time": date(2026, 3, 14)}, "ISO 8601"),
        ("timeline", [SAMPLES, 16_000], {"smoothing": None}, "smoothing must be"),
        ("predict_batch", [SAMPLES, 16_000], {}, "which is one clip"),
        ("predict_batch", ["a.wav"], {}, "got str"),
        ("predict_files", [None], {}, "list of paths"),
        ("listen", ["a.wav", 16_000], {}, "binary file"),
        ("save", [None], {}, "path must be"),
    ],
)
def test_wrong_argument_type_raises_usage_error(starter_model, method, arguments, options, message):
    with pytest.raises(UsageError, match=message):
        getattr(starter_model, method)(*arguments, **options)
