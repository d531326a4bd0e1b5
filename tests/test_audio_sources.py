"""Audio from bytes and file objects, checked against the same content read from a path."""

import gzip
import io
import os
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import encode_audio, generate_noise, read_audio, write_audio

from hearabouts.audio.recording import open_file
from hearabouts.audio.sources import is_audio_source
from hearabouts.errors import AudioError

CODECS = {"wav": "pcm_s24le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "ipod": "aac", "mpegts": "mp2"}
PREFIX = b"bytes before the current position"


def open_file_objects(content, directory, stack):
    """Return one file object of each kind, positioned at the start of `content`."""
    (directory / "prefixed").write_bytes(PREFIX + content)
    spooled_file = stack.enter_context(tempfile.SpooledTemporaryFile())  # noqa: SIM115
    spooled_file.write(PREFIX + content)
    spooled_file.seek(0)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", PREFIX + content)
    read_descriptor, write_descriptor = os.pipe()

    def write_pipe():
        with os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(PREFIX + content)

    stack.enter_context(ThreadPoolExecutor(1)).submit(write_pipe)
    files = [(directory / "prefixed").open("rb"), io.BytesIO(PREFIX + content), spooled_file]
    files += [zipfile.ZipFile(buffer).open("member"), os.fdopen(read_descriptor, "rb")]  # noqa: SIM115
    for file in files:
        assert stack.enter_context(file).read(len(PREFIX)) == PREFIX
    return files


@pytest.mark.parametrize("container_format", CODECS)
@pytest.mark.parametrize("condition", ["intact", "damaged", "concatenated"])
def test_open_file_bytes_and_file_objects_match_path(tmp_path, container_format, condition):
    path = encode_audio(tmp_path / "clip", generate_noise(3), 16_000, container_format, CODECS[container_format])
    content = path.read_bytes()
    if condition == "damaged":
        content = content[: len(content) // 2] + bytes(400) + content[len(content) // 2 + 400 :]
    path.write_bytes(content := content * 2 if condition == "concatenated" else content)
    expected_samples, expected_sample_rate = read_audio(path)
    with ExitStack() as stack:
        files = open_file_objects(content, tmp_path, stack)
        for source in (content, bytearray(content), memoryview(PREFIX + content)[len(PREFIX) :], *files):
            samples, sample_rate = read_audio(source)
            assert sample_rate == expected_sample_rate
            assert np.array_equal(samples, expected_samples), source
        assert [file.read() for file in files] == [b""] * len(files)


def test_open_file_unusable_file_object_raises_with_name_and_cause(tmp_path):
    path = write_audio(tmp_path / "clip.wav", generate_noise(20))
    with path.open(encoding="utf-8") as file, pytest.raises(AudioError, match=r"clip\.wav: is open in text mode"):
        open_file(file)
    with path.open("ab") as file, pytest.raises(AudioError, match=r"clip\.wav: cannot be read.*'rb'"):
        open_file(file)
    with path.open("rb") as file:
        recording = open_file(file)
    with pytest.raises(AudioError, match=r"clip\.wav: was closed during decoding"):
        list(recording.blocks)
    with pytest.raises(AudioError, match=r"clip\.wav: is closed"):
        open_file(file)
    (exhausted_file := io.BytesIO()).write(b"RIFF")
    for source, message in [
        (b"", "<bytes>: is empty"),
        (b"notes\n" * 100, "<bytes>: not audio"),
        (exhausted_file, r"<stream>: has no bytes after position 4; call seek\(0\)"),
        (SimpleNamespace(read=lambda _: None), r"<stream>: read\(\) returned NoneType"),
        (gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"RIFF")[:-4])), "<stream>: cannot be read"),
    ]:
        with pytest.raises(AudioError, match=message):
            open_file(source)


def test_open_file_error_offsets_count_from_initial_position(tmp_path):
    content = write_audio(tmp_path / "clip.wav").read_bytes()
    (file := io.BytesIO(PREFIX + content + content[:12] + b"\1" * 1000)).seek(len(PREFIX))
    with pytest.raises(AudioError, match="appended at byte 32,044 of 33,056"):
        read_audio(file)


@pytest.mark.parametrize(
    "playlist",
    [
        b"ffconcat version 1.0\nfile real.wav\n",
        b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.wav\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_open_file_playlist_does_not_open_listed_file(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "real.wav")
    (path := tmp_path / "list.m3u8").write_bytes(playlist)
    with path.open("rb") as file:
        for source in (path, playlist, file):
            with pytest.raises(AudioError, match="not audio"):
                open_file(source)


def test_is_audio_source_accepts_files_and_rejects_samples():
    assert all(map(is_audio_source, ["a.wav", Path("a.wav"), b"", bytearray(), memoryview(b""), io.BytesIO()]))
    assert not any(map(is_audio_source, [np.zeros(4, np.uint8), [0.0], ["a.wav"], None]))
