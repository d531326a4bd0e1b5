import random
import shutil
import sys
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest
import soundfile
from helpers import encode_audio, generate_noise, write_audio

import hearabouts
from hearabouts.inference import batch_prediction, spool

MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"


@pytest.fixture(scope="module")
def small_model():
    return hearabouts.load(MODEL_PATH)


@pytest.fixture
def audio_directory(park_audio_path, tmp_path):
    for index, clip in enumerate(sorted(park_audio_path.parent.iterdir())[:60]):
        (tmp_path / "audio").mkdir(exist_ok=True)
        shutil.copy(clip, tmp_path / "audio" / f"{index:02}.wav")
    return tmp_path / "audio"


@pytest.fixture
def opened_names(monkeypatch):
    names, open_file = [], batch_prediction.open_file
    monkeypatch.setattr(batch_prediction, "open_file", lambda file: names.append(file.name) or open_file(file))
    return names


def interrupt_prediction(small_model, audio_directory, opened_names, **options):
    results = small_model.predict_files(audio_directory, **options)
    assert len(list(islice(results, 20))) == 20
    results.close()
    opened_names.clear()


@pytest.mark.parametrize("timeline", [False, True])
def test_predict_files_after_interruption_reads_only_missing_or_changed_files(
    small_model, audio_directory, opened_names, timeline
):
    interrupt_prediction(small_model, audio_directory, opened_names, timeline=timeline)
    write_audio(audio_directory / "03.wav")
    resumed = list(small_model.predict_files(audio_directory, timeline=timeline))
    assert [name for name in opened_names if name < "18"] == ["03.wav"]
    opened_names.clear()
    assert list(small_model.predict_files(audio_directory, timeline=timeline)) == resumed
    assert {f"{index:02}.wav" for index in range(60)} == set(opened_names)


def test_predict_files_with_other_model_or_option_ignores_journal(small_model, audio_directory, opened_names):
    interrupt_prediction(small_model, audio_directory, opened_names)
    for other_model, options in ((hearabouts.load("starter"), {}), (small_model, {"min_confidence": 0.9})):
        list(other_model.predict_files(audio_directory, **options))
        assert "00.wav" in opened_names
        opened_names.clear()


def test_predict_files_with_damaged_journal_or_unwritable_cache_gives_same_results(
    small_model, audio_directory, opened_names, tmp_path, monkeypatch
):
    expected = list(small_model.predict_files(audio_directory))
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))
    interrupt_prediction(small_model, audio_directory, opened_names)
    (journal,) = tmp_path.glob("cache/journals/*")
    journal.write_bytes(journal.read_bytes()[:2000].replace(b"[{", b"\xff{", 1))
    assert list(small_model.predict_files(audio_directory)) == expected
    monkeypatch.setenv("HEARABOUTS_CACHE", str(audio_directory / "00.wav"))
    assert list(small_model.predict_files(audio_directory)) == expected


def test_predict_files_on_processes_equals_threads(small_model, park_audio_path, tmp_path, monkeypatch, capfd):
    for index in range(4):
        encode_audio(
            tmp_path / f"{index}.mp3", *soundfile.read(park_audio_path), "mp3", "libmp3lame", 64_000 + 32_000 * index
        )
    (tmp_path / "2.m4a").write_text("not sound")
    (tmp_path / "junk.wav").write_bytes(park_audio_path.read_bytes() + random.Random(0).randbytes(50_000))
    monkeypatch.setenv("HEARABOUTS_CORES", "2")
    expected = list(map(repr, small_model.predict_files(tmp_path)))
    monkeypatch.setattr(batch_prediction, "_MIN_COMPRESSED_BYTES_FOR_PROCESSES", 0)
    monkeypatch.setattr(batch_prediction, "_MAX_CLIP_BYTES", 0)
    monkeypatch.setattr(batch_prediction, "open_file", None)  # so that no file can be read in this process
    capfd.readouterr()
    assert list(map(repr, small_model.predict_files(tmp_path))) == expected
    assert "junk.wav: ignored 50,000 bytes" in capfd.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_predict_files_keeps_undecodable_file_names(small_model, park_audio_path, tmp_path):
    names = [shutil.copy(park_audio_path, str(tmp_path / name)) for name in ("a\udcff.wav", "b.wav")]
    assert list(small_model.predict_files(tmp_path)) == [small_model.predict(name) for name in names]


def test_predict_files_failure_within_file_yields_only_error(small_model, tmp_path):
    samples = [0.1, -0.1, 0.05] * 400_000 + [float("nan")]
    (result,) = small_model.predict_files(write_audio(tmp_path / "bad.wav", samples, subtype="FLOAT"), timeline=True)
    assert isinstance(result, hearabouts.HearaboutsError)


def test_predict_files_windows_memory_is_independent_of_prediction_count(small_model, tmp_path, monkeypatch):
    probabilities = {f"class_{index}": index / 100 for index in range(20)}
    paths = [write_audio(tmp_path / f"{name}.wav") for name in "ab"]

    def measure_peak_bytes(window_count):
        def generate_windows(*arguments):
            return (
                hearabouts.Prediction(None, start, start + 5, "a", 0.5, probabilities) for start in range(window_count)
            )

        monkeypatch.setattr(batch_prediction, "iter_predictions", generate_windows)
        tracemalloc.start()
        assert sum(1 for _ in small_model.predict_files(paths, windows=True)) == 2 * window_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(4000) < 2 * measure_peak_bytes(400)


@pytest.mark.parametrize("is_chunk_lost", [False, True])
def test_predict_files_resumes_spooled_windows_only_if_complete(
    small_model, tmp_path, monkeypatch, opened_names, is_chunk_lost
):
    monkeypatch.setattr(spool, "_CHUNK_LENGTH", 2)
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HEARABOUTS_CORES", "1")
    paths = [write_audio(tmp_path / f"{name}.wav", generate_noise(10)) for name in "ab"]
    expected = [window for path in paths for window in small_model.windows(path)]
    results = small_model.predict_files(paths, windows=True)
    assert list(islice(results, len(expected))) == expected
    results.close()
    if is_chunk_lost:
        (journal,) = tmp_path.glob("cache/journals/*")
        journal.write_bytes(journal.read_bytes().replace(b'"chunk_index":1', b"", 1))
    opened_names.clear()
    resumed = list(small_model.predict_files(paths, windows=True))
    assert (resumed, resumed[0].channel, "a.wav" in opened_names) == (expected, 1, is_chunk_lost)
