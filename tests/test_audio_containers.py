"""Files whose headers, boundaries or timestamps differ from those of one clean recording."""

import io
import os
import struct
import subprocess
import sys
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import soxr
from helpers import encode_audio, generate_noise, read_audio

from hearabouts.audio import ffmpeg, signatures
from hearabouts.audio.mono import MonoStream
from hearabouts.audio.recording import open_file
from hearabouts.errors import AudioError

pytestmark = pytest.mark.usefixtures("unmuted_tones")

SAMPLE_RATE = 16_000
SIZED_FORMATS = [
    *(("WAV", subtype, "FILE") for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW", "IMA_ADPCM")),
    ("WAV", "PCM_16", "BIG"),
    ("AIFF", "PCM_16", "LITTLE"),
    *((name, "PCM_24", "FILE") for name in ("AIFF", "RF64", "W64", "CAF", "AU")),
]
TRAILING_BYTES = {
    "random": np.random.default_rng(0).bytes(200_000),
    "zeros": bytes(100_000),
    "text": b"12:00:01 battery 4.1 V, gain medium\n" * 2000,
    "mpeg_sync": b"\xff\xfb" + np.random.default_rng(1).bytes(50_000),
}
# Resident memory includes FFmpeg's allocations. Unlike `ru_maxrss`, VmHWM does not start at the parent's peak.
PEAK_MEMORY_SCRIPT = """
import pathlib, sys, types
from hearabouts.audio.recording import open_file

for path in sys.argv[2:]:
    source = types.SimpleNamespace(read=open(path, "rb").read) if sys.argv[1] == "non_seekable" else path
    frame_count = sum(map(len, open_file(source).blocks))
    print(frame_count, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.fixture
def file_factory(tmp_path):
    def write_file(content):
        (tmp_path / "input").write_bytes(content)
        return tmp_path / "input"

    return write_file


def encode_soundfile(samples, file_format, subtype=None, endian="FILE", sample_rate=SAMPLE_RATE):
    soundfile.write(buffer := io.BytesIO(), samples, sample_rate, subtype, endian, file_format)
    return buffer.getvalue()


def decode_soundfile(content):
    return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0]


def create_id3_tag(size):
    return b"ID3\3\0\0" + bytes(size >> shift & 0x7F for shift in (21, 14, 7, 0)) + bytes(size)


def generate_tone(frequency, sample_rate, seconds=1):
    return (0.5 * np.sin(2 * np.pi * frequency * np.arange(seconds * sample_rate) / sample_rate)).astype(np.float32)


def read_mono(path, sample_rate=SAMPLE_RATE, channel=None):
    return np.concatenate(list(MonoStream(open_file(path), sample_rate, channel)))


def encode_stream(container_format, codec, tracks, *, sample_rate=SAMPLE_RATE, default_index=None, has_video=False):
    """Encode `tracks`: per audio stream, a list of (start in seconds, samples shaped (channels, frames)) pairs."""
    with av.open(buffer := io.BytesIO(), "w", format=container_format) as container:
        video = container.add_stream("mpeg4", rate=1, width=16, height=16) if has_video else None
        layout = ("mono", "stereo")[len(tracks[0][0][1]) - 1]
        streams = [container.add_stream(codec, rate=sample_rate, layout=layout) for _ in tracks]
        if default_index is not None:
            streams[default_index].disposition = av.stream.Disposition.default
        if video:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + video.encode())
        for stream, track in zip(streams, tracks, strict=True):
            for start, samples in track:
                frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
                frame.sample_rate, frame.time_base = sample_rate, Fraction(1, sample_rate)
                frame.pts = round(start * sample_rate)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return buffer.getvalue()


def split_into_frames(samples, start=0.0, frame_size=1024):
    offsets = range(0, len(samples) - frame_size + 1, frame_size)
    return [(start + offset / SAMPLE_RATE, samples[None, offset : offset + frame_size]) for offset in offsets]


@pytest.mark.parametrize("stated_count", [1, SAMPLE_RATE // 2, SAMPLE_RATE - 1, 2 * SAMPLE_RATE, 2**36 - 1])
def test_open_file_flac_with_wrong_sample_count_is_read_completely(file_factory, stated_count):
    content = bytearray(encode_soundfile(generate_noise(), "FLAC"))
    expected = decode_soundfile(content)
    content[21:26] = (content[21] >> 4 << 36 | stated_count).to_bytes(5)
    np.testing.assert_array_equal(read_audio(file_factory(content))[0], expected)


@pytest.mark.parametrize("options", SIZED_FORMATS, ids=str)
@pytest.mark.parametrize("gains", [(0.02, 2), (2, 0.1), (0, 1)], ids=str)
def test_open_file_stale_header_loses_no_samples(file_factory, options, gains):
    first_samples, second_samples = (gain * generate_noise(3.051, seed=seed) for seed, gain in enumerate(gains))
    complete_content = encode_soundfile(np.concatenate([first_samples, second_samples]), *options)
    stale_content = encode_soundfile(first_samples, *options)
    header_size = stale_content.index(b"SSND" if options[0] == "AIFF" else b"data") + 24 if options[0] != "AU" else 24
    samples = read_audio(file_factory(stale_content[:header_size] + complete_content[header_size:]))[0]
    np.testing.assert_allclose(samples, decode_soundfile(complete_content), atol=0.01 if "ADPCM" in options[1] else 0)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize(
    "tail",
    [
        generate_noise() / 50 + 0.03,
        generate_noise() / 5000,
        (generate_tone(300, SAMPLE_RATE) * 4 + generate_noise() * 3).clip(-1, 1),
    ],
    ids=["dc", "faint", "clipped"],
)
def test_open_file_stale_header_followed_by_different_sound_loses_no_samples(file_factory, subtype, tail):
    content = encode_soundfile(generate_noise(), "WAV", subtype) + encode_soundfile(tail, "RAW", subtype, "LITTLE")
    np.testing.assert_allclose(read_audio(file_factory(content))[0][SAMPLE_RATE:, 0], tail, atol=1e-4)


@pytest.mark.parametrize(
    "tail",
    [TRAILING_BYTES["text"].decode().encode("utf-16"), np.arange(5000, dtype="<i8").tobytes()],
    ids=["utf16", "table"],
)
def test_open_file_word_aligned_trailing_data_is_not_decoded(file_factory, tail):
    assert len(read_audio(file_factory(encode_soundfile(generate_noise(), "WAV") + tail))[0]) == SAMPLE_RATE


def test_open_file_stale_header_followed_by_silence_and_samples_loses_no_samples(file_factory):
    expected = np.concatenate([generate_noise(), np.zeros(20 * SAMPLE_RATE), generate_noise(0.5)])
    content = encode_soundfile(generate_noise(), "WAV")[:44] + encode_soundfile(expected, "WAV")[44:]
    np.testing.assert_allclose(read_audio(file_factory(content))[0][:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("options", SIZED_FORMATS, ids=str)
def test_open_file_truncated_file_is_read_to_its_end(file_factory, options):
    content = encode_soundfile(generate_noise(4), *options)
    samples = read_audio(file_factory(content[: len(content) // 2]))[0]
    assert len(samples) / SAMPLE_RATE == pytest.approx(2, abs=0.07)
    np.testing.assert_array_equal(samples[:SAMPLE_RATE], decode_soundfile(content)[:SAMPLE_RATE])


@pytest.mark.parametrize("options", [*SIZED_FORMATS, ("FLAC",), ("OGG",)], ids=str)
@pytest.mark.parametrize("tail_kind", TRAILING_BYTES)
def test_open_file_trailing_bytes_are_not_decoded(file_factory, options, tail_kind):
    content = encode_soundfile(generate_noise(), *options)
    samples = read_audio(file_factory(content + TRAILING_BYTES[tail_kind]))[0]
    np.testing.assert_allclose(samples, decode_soundfile(content), atol=1e-5)


@pytest.mark.parametrize("options", [*SIZED_FORMATS, ("FLAC",), ("OGG",)], ids=str)
@pytest.mark.parametrize("separator", [b"", bytes(513), create_id3_tag(300)], ids=["none", "padding", "id3"])
def test_open_file_concatenated_files_are_all_decoded(file_factory, options, separator):
    contents = [encode_soundfile(generate_noise(2.0001, seed=seed)[1:], *options) for seed in range(3)]
    expected = np.concatenate([decode_soundfile(content) for content in contents])
    np.testing.assert_allclose(read_audio(file_factory(separator.join(contents)))[0], expected, atol=1e-5)


@pytest.mark.parametrize("stated_size", [0, 1002, 40_000, 0xFFFFFFFF])
def test_open_file_concatenated_wavs_with_wrong_sizes_are_all_decoded(file_factory, stated_size):
    content = bytearray(encode_soundfile(generate_noise(), "WAV"))
    expected = np.tile(decode_soundfile(content), (2, 1))
    struct.pack_into("<I", content, 40, stated_size)
    np.testing.assert_array_equal(read_audio(file_factory(content * 2))[0], expected)


@pytest.mark.parametrize("scan_bytes", range(60, 68))
def test_open_file_signature_across_scan_boundary_is_found(file_factory, monkeypatch, scan_bytes):
    monkeypatch.setattr(signatures, "_SCAN_BYTES", scan_bytes)
    content = encode_soundfile(generate_noise(0.01), "WAV")
    assert len(read_audio(file_factory(content + bytes(61) + content))[0]) == 320


def test_open_file_wav_embedded_in_metadata_chunk_is_not_decoded(file_factory):
    content = encode_soundfile(generate_noise(), "WAV")
    assert (
        len(read_audio(file_factory(content + b"JUNK" + struct.pack("<I", len(content)) + content))[0]) == SAMPLE_RATE
    )


def test_open_file_compressed_aiff_with_stale_header_raises(tmp_path, file_factory):
    content = encode_audio(tmp_path / "plain", generate_noise(4), SAMPLE_RATE, "aiff", "adpcm_ima_qt").read_bytes()
    with pytest.raises(AudioError, match="past the size in its header"):
        read_audio(file_factory(content + content[-20_000:]))


def test_open_file_undecodable_appended_file_raises_with_its_offset(file_factory):
    content = encode_soundfile(generate_noise(), "WAV")
    with pytest.raises(AudioError, match="appended at byte 32,044 of 33,056"):
        read_audio(file_factory(content + content[:12] + b"\1" * 1000))


CODECS = {
    "wav": "pcm_s16le",
    "flac": "flac",
    "ogg": "libopus",
    "mp3": "libmp3lame",
    "adts": "aac",
    "ipod": "aac",
    "matroska": "flac",
    "mpegts": "aac",
    "flv": "aac",
    "avi": "pcm_s16le",
    "wv": "wavpack",
}


@pytest.mark.parametrize(
    ("first_format", "second_format"),
    [
        *((name, name) for name in CODECS),
        *(
            ("wav", "mp3"),
            ("wav", "adts"),
            ("mp3", "wav"),
            ("flac", "ogg"),
            ("flac", "wav"),
            ("ogg", "mp3"),
            ("ipod", "flac"),
        ),
        *(("mp3", "adts"), ("adts", "mp3")),
    ],
)
def test_open_file_format_change_keeps_bandwidth_and_opposite_phase_channels(file_factory, first_format, second_format):
    low_tone, high_tone = generate_tone(500, 8000), generate_tone(9000, 48_000, 2)
    content = encode_stream(first_format, CODECS[first_format], [[(0, low_tone[None])]], sample_rate=8000)
    stereo = np.stack([high_tone, -high_tone])
    content += encode_stream(second_format, CODECS[second_format], [[(0, stereo)]], sample_rate=48_000)
    samples = read_mono(file_factory(content), 32_000)
    assert len(samples) / 32_000 == pytest.approx(3, abs=0.25)  # Some of these cannot state their encoder's delay.
    for window, frequency in ((samples[8000:24_000], 500), (samples[-32_000:-16_000], 9000)):
        assert 2 * np.abs(np.fft.rfft(window)).argmax() == frequency
        assert window.std() == pytest.approx(0.5**1.5, rel=0.1)


def test_open_file_chained_vorbis_follows_sample_rate_changes(file_factory):
    links = [
        encode_soundfile(generate_noise(3, sample_rate), "OGG", sample_rate=sample_rate)
        for sample_rate in (8000, 44_100, 22_050)
    ]
    expected = [soxr.resample(*soundfile.read(io.BytesIO(link)), SAMPLE_RATE) for link in links]
    np.testing.assert_allclose(read_mono(file_factory(b"".join(links))), np.concatenate(expected), atol=0.005)


def test_mono_stream_channel_count_change_keeps_selected_channel_or_raises(file_factory):
    stereo, mono = np.stack([generate_noise(), generate_noise() / 10], axis=1), generate_noise(seed=1)
    path = file_factory(encode_soundfile(stereo, "WAV") + encode_soundfile(mono, "WAV"))
    np.testing.assert_allclose(read_mono(path, channel=2), np.concatenate([stereo[:, 1], mono]), atol=2e-3)
    path = file_factory(encode_soundfile(np.tile(stereo, 2), "WAV") + encode_soundfile(stereo, "WAV"))
    with pytest.raises(AudioError, match=r"no channel 4 from 1\.00 s"):
        read_mono(path, channel=4)


@pytest.mark.parametrize("container_format", ["flac", "adts", "mp3", "wav", "ogg"])
def test_open_file_large_id3_tag_is_skipped(tmp_path, file_factory, container_format):
    path = encode_audio(
        tmp_path / "plain", generate_noise(), SAMPLE_RATE, container_format, CODECS[container_format], 32_000
    )
    tagged_path = file_factory(create_id3_tag(2 << 20) + path.read_bytes())
    np.testing.assert_array_equal(read_audio(tagged_path)[0], read_audio(path)[0])


def test_open_file_mp3_gapless_tag_trims_encoder_delay(file_factory):
    with av.open(
        buffer := io.BytesIO(), "w", format="mp3", options={"write_xing": "0", "id3v2_version": "0"}
    ) as output:
        stream = output.add_stream("libmp3lame", rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(generate_noise(1, 48_000)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        output.mux(stream.encode(frame) + stream.encode())
    comment = b"\0engiTunSMPB\0 00000000 00000451 000001AF 000000000000BB80 00000000 00000000\0"
    body = b"COMM" + len(comment).to_bytes(4) + bytes(2) + comment
    assert len(read_audio(file_factory(create_id3_tag(len(body))[:10] + body + buffer.getvalue()))[0]) == 48_000


@pytest.mark.parametrize("container_format", ["matroska", "mp4"])
@pytest.mark.parametrize(("default_index", "frequency"), [(None, 300), (1, 600), (2, 900)])
def test_open_file_default_audio_stream_is_decoded(file_factory, container_format, default_index, frequency):
    tracks = [[(0, generate_tone(track_frequency, SAMPLE_RATE)[None])] for track_frequency in (300, 600, 900)]
    content = encode_stream(container_format, "flac", tracks, default_index=default_index, has_video=True)
    assert np.abs(np.fft.rfft(read_mono(file_factory(content))[:SAMPLE_RATE])).argmax() == frequency


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize("starts", [(12,), (0.5, 2), (0, 720)], ids=str)
def test_open_file_late_start_and_gaps_become_silence(file_factory, container_format, starts):
    track = [frame for start in starts for frame in split_into_frames(generate_tone(500, SAMPLE_RATE), start)]
    samples = read_audio(file_factory(encode_stream(container_format, "aac", [track], has_video=True)))[0][:, 0]
    times = np.flatnonzero(np.abs(samples) > 0.25) / SAMPLE_RATE
    onsets = times[np.diff(times, prepend=-1) > 0.3]
    np.testing.assert_allclose(onsets, starts, atol=0.14)  # AAC's delay and overlap are 64 ms each.


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("input_kind", ["continuous", "gap", "non_seekable"])
def test_open_file_peak_memory_does_not_grow_with_duration(tmp_path, input_kind):
    durations, samples = (64, 7200 if input_kind == "gap" else 1024), generate_noise(4)[None]
    paths = [tmp_path / "short", tmp_path / "long"]
    for path, seconds in zip(paths, durations, strict=True):
        starts = (0, seconds - 4) if input_kind == "gap" else range(0, seconds, 4)
        path.write_bytes(encode_stream("matroska", "pcm_f32le", [[(start, samples) for start in starts]]))
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, input_kind, *paths])
    frame_counts, (short_peak_kib, long_peak_kib) = np.loadtxt(output.splitlines()).T
    assert list(frame_counts / SAMPLE_RATE) == list(durations)
    assert long_peak_kib - short_peak_kib < 16 * 1024  # The long input's samples take at least 62 MiB.


def test_open_file_gap_past_duration_limit_raises(file_factory):
    track = [(0, generate_noise()[None]), (32 * 86_400, generate_noise()[None])]
    with pytest.raises(AudioError, match="longer than 31 days"):
        next(open_file(file_factory(encode_stream("matroska", "pcm_s16le", [track]))).blocks)


def test_open_file_timestamp_far_past_stated_duration_inserts_no_silence(file_factory):
    content = encode_stream("matroska", "pcm_s16le", [[(0, generate_noise()[None]), (86_400, generate_noise()[None])]])
    content = content.replace(struct.pack(">d", 86_401_000), struct.pack(">d", 2000))
    assert sum(len(block) for block in open_file(file_factory(content)).blocks) == 2 * SAMPLE_RATE


@pytest.mark.parametrize("pattern", ["uniform", "alternating", "sparse", "runs"])
@pytest.mark.parametrize("gap_seconds", [0, 3])
def test_open_file_timestamp_jitter_inserts_and_drops_nothing(file_factory, pattern, gap_seconds):
    frames, indices = split_into_frames(expected := generate_noise(10), frame_size=500), np.arange(320)
    jitter = {
        "uniform": np.random.default_rng(0).uniform(-1, 1, 320),
        "alternating": (-1.0) ** indices,
        "sparse": indices % 50 == 7,
        "runs": (-1.0) ** (indices // 16),
    }[pattern]
    offsets = 0.015 * (1 + jitter) + gap_seconds * (indices >= 160)
    track = [(start + offset, samples) for (start, samples), offset in zip(frames, offsets, strict=True)]
    samples = read_audio(file_factory(encode_stream("matroska", "pcm_f32le", [track], has_video=True)))[0][:, 0]
    assert len(samples) / SAMPLE_RATE == pytest.approx(10 + gap_seconds, abs=0.031 if gap_seconds else 0)
    np.testing.assert_array_equal(samples[samples != 0], expected)


def measure_seconds(path):
    return len(read_mono(path)) / SAMPLE_RATE


def encode_tone(container_format, codec, frequency=500, *, seconds=1, start=0, is_seekable=True, **options):
    """Encode at 32 kHz, which all the codecs support, with the muxer's `options`."""
    buffer = io.BytesIO()
    with av.open(
        buffer if is_seekable else SimpleNamespace(write=buffer.write), "w", container_format, options
    ) as output:
        stream = output.add_stream(codec, rate=32_000, layout="mono", bit_rate=64_000)
        frame = av.AudioFrame.from_ndarray(generate_tone(frequency, 32_000, seconds)[None], "fltp", "mono")
        frame.sample_rate, frame.time_base, frame.pts = 32_000, Fraction(1, 32_000), start * 32_000
        output.mux(stream.encode(frame) + stream.encode())
    return buffer.getvalue()


def assert_tone_sequence(path, expected_frequencies):
    """Assert that `path` has one tone per frequency, each lasting 1 s plus its encoder's delay."""
    samples = read_mono(path)
    assert len(samples) / SAMPLE_RATE == pytest.approx(len(expected_frequencies), rel=0.08)
    segments = np.array_split(samples, len(expected_frequencies))
    frequencies = [np.abs(np.fft.rfft(segment, SAMPLE_RATE)).argmax() for segment in segments]
    assert frequencies == pytest.approx(expected_frequencies, abs=2)


STRUCTURED_BYTES = {
    "japanese": ("公園で録音しました。風は弱い。" * 2000).encode(),
    "russian": ("Запись утром, ветер слабый. " * 2000).encode(),
    "russian_utf16": ("Запись утром, ветер слабый. " * 2000).encode("utf-16"),
    "bitmap": b"BM" + bytes(52) + np.linspace(0, 255, 20_000).astype(np.uint8).tobytes() * 4,
    "table": np.random.default_rng(0).integers(0, 2**20, 20_000).tobytes(),
}


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW"])
@pytest.mark.parametrize("tail_kind", STRUCTURED_BYTES)
def test_open_file_structured_trailing_bytes_are_reported_and_not_decoded(file_factory, caplog, subtype, tail_kind):
    content, tail = encode_soundfile(generate_noise(), "WAV", subtype), STRUCTURED_BYTES[tail_kind]
    assert len(read_audio(file_factory(content + tail))[0]) == SAMPLE_RATE
    assert f"ignored {len(tail):,} bytes from byte {len(content):,}" in caplog.text


def test_open_file_mixed_padding_is_ignored_without_warning(file_factory, caplog):
    assert (
        len(read_audio(file_factory(encode_soundfile(generate_noise(), "WAV") + bytes(50_000) + b"\xff" * 50_000))[0])
        == SAMPLE_RATE
    )
    assert not caplog.records


@pytest.mark.parametrize("stated_seconds", [1, 2, 4])
def test_open_file_gsm_with_stale_header_is_read_completely(file_factory, stated_seconds):
    complete_content, stale_content = (
        encode_soundfile(generate_noise(seconds), "WAV", "GSM610") for seconds in (8, stated_seconds)
    )
    header_size = stale_content.index(b"data") + 8
    assert measure_seconds(file_factory(stale_content[:header_size] + complete_content[header_size:])) == pytest.approx(
        8, abs=0.03
    )


@pytest.mark.parametrize(
    ("container_format", "codec", "options"),
    [
        ("mpegts", "aac", {"mpegts_start_pid": "300"}),
        ("mpegts", "aac", {"mpegts_start_pid": "300", "mpegts_service_id": "7"}),
        ("mpegts", "ac3", {}),
        ("mpegts", "mp2", {}),
        ("mpeg", "ac3", {}),
    ],
    ids=str,
)
def test_open_file_mpeg_stream_change_is_followed(file_factory, caplog, container_format, codec, options):
    first_file = encode_tone(container_format, "aac" if container_format == "mpegts" else "mp2")
    second_file = encode_tone(container_format, codec, 900, start=1, **options)
    assert_tone_sequence(file_factory(first_file + second_file + first_file), [500, 900, 500])
    assert not caplog.records


@pytest.mark.parametrize("codec", ["aac", "mp2"])
@pytest.mark.parametrize(("stream_id", "start"), [(0xC0, 0), (0xC0, 1000), (0xE0, 1000)])
def test_open_file_corrupt_first_transport_timestamp_inserts_no_silence(file_factory, codec, stream_id, start):
    with av.open(buffer := io.BytesIO(), "w", format="mpegts") as output:
        video = output.add_stream("mpeg4", rate=10, width=16, height=16)
        audio = output.add_stream(codec, rate=SAMPLE_RATE, layout="mono", bit_rate=32_000)
        for index in range(30):
            image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame = av.AudioFrame.from_ndarray(generate_noise(0.1, seed=index)[None], "fltp", "mono")
            image.pts, frame.pts, frame.sample_rate = (
                10 * start + index,
                (10 * start + index) * SAMPLE_RATE // 10,
                SAMPLE_RATE,
            )
            output.mux(video.encode(image) + audio.encode(frame))
        output.mux(video.encode() + audio.encode())
    content = bytearray(buffer.getvalue())
    expected = read_audio(file_factory(content))[0]
    content[content.index(bytes([0, 0, 1, stream_id])) + 10] ^= 0x10  # 746 s later from 0 s, and earlier from 1000 s
    np.testing.assert_array_equal(read_audio(file_factory(content))[0], expected)


@pytest.mark.parametrize(
    "tag",
    [
        b"APETAGEX" + bytes(24) + TRAILING_BYTES["random"][:60_000] + b"APETAGEX" + bytes(24),
        b"Title\0" + b"x" * 9000 + b"APETAGEX" + bytes(24),
        b"LYRICSBEGINLYR09000" + b"la " * 3000 + b"009019LYRICS200TAG" + bytes(125),
    ],
    ids=["ape", "ape_footer_only", "lyrics3"],
)
def test_open_file_trailing_tag_between_mp3_files_inserts_no_silence(file_factory, caplog, tag):
    first_file, second_file = (
        encode_tone("mp3", "libmp3lame", frequency, id3v2_version="0") for frequency in (500, 900)
    )
    assert_tone_sequence(file_factory(first_file + tag + second_file + tag), [500, 900])
    assert not caplog.records


@pytest.mark.parametrize("first_file", [("flac", "flac"), ("ipod", "aac"), ("ogg", "flac")], ids=str)
@pytest.mark.parametrize("second_file", [("adts", "aac"), ("mp2", "mp2"), ("mpegts", "aac"), ("mpeg", "mp2")], ids=str)
def test_open_file_appended_file_without_signature_is_decoded(file_factory, first_file, second_file):
    assert_tone_sequence(file_factory(encode_tone(*first_file) + encode_tone(*second_file, 900)), [500, 900])


@pytest.mark.parametrize("sample_rate", [8000, 22_050, 44_100])
def test_open_file_untagged_mp3_after_flac_is_decoded(file_factory, sample_rate):
    content = encode_stream(
        "mp3", "libmp3lame", [[(0, generate_tone(900, sample_rate)[None])]], sample_rate=sample_rate
    )
    assert_tone_sequence(file_factory(encode_tone("flac", "flac") + content[content.index(b"\xff") :]), [500, 900])


@pytest.mark.parametrize(
    "first_file",
    [
        *(("matroska", "flac"), ("flv", "aac"), ("asf", "wmav2"), ("mpegts", "aac"), ("mpeg", "mp2")),
        *(("ac3", "ac3"), ("wv", "wavpack")),
    ],
    ids=str,
)
def test_open_file_wav_after_streamed_container_is_decoded(file_factory, first_file):
    content = encode_tone(*first_file, is_seekable=False) + encode_tone("wav", "pcm_s16le", 900)
    assert_tone_sequence(file_factory(content), [500, 900])


def test_open_file_matroska_with_damaged_last_cluster_reports_the_loss(file_factory, caplog):
    content = bytearray(encode_tone("matroska", "aac", seconds=4))
    assert measure_seconds(file_factory(content)) == pytest.approx(4, abs=0.05)
    assert not caplog.records
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    lost_seconds = 4 - measure_seconds(file_factory(content))
    assert float(caplog.messages[0].split("the last ")[1].split()[0]) == pytest.approx(lost_seconds, abs=0.1)


def test_open_file_transport_stream_followed_by_zeros_is_decoded(file_factory):
    content = encode_tone("mpegts", "aac")
    expected = read_audio(file_factory(content))[0]
    np.testing.assert_array_equal(read_audio(file_factory(content + bytes(300_000)))[0], expected)


@pytest.mark.parametrize("container_format", ["flac", "wav", "ipod", "adts"])
def test_open_file_padding_outside_id3_tag_is_skipped(file_factory, container_format):
    content = encode_tone(container_format, CODECS[container_format])
    expected = read_audio(file_factory(content))[0]
    np.testing.assert_array_equal(read_audio(file_factory(create_id3_tag(300) + bytes(512) + content))[0], expected)


def test_open_file_git_lfs_pointer_error_names_cause(file_factory):
    path = file_factory(b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 32044\n")
    with pytest.raises(AudioError, match=r"Git LFS pointer.*git lfs pull"):
        open_file(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_open_file_fifo_error_names_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    with pytest.raises(AudioError, match=r"pipe\.wav: is a FIFO"):
        open_file(tmp_path / "pipe.wav")


@pytest.mark.parametrize(("container_format", "codec"), [("mp3", "libmp3lame"), ("ipod", "aac")])
def test_intact_clip_skips_packet_loop_and_damaged_one_does_not(tmp_path, monkeypatch, container_format, codec):
    """Bytes are always decoded packet by packet."""
    path = encode_audio(tmp_path / "a:b,c'.x", generate_noise(3, 48_000), 48_000, container_format, codec)
    content, loop_calls, iter_frames = path.read_bytes(), [], ffmpeg.iter_frames_with_gaps
    monkeypatch.setattr(ffmpeg, "iter_frames_with_gaps", lambda *args: loop_calls.append(1) or iter_frames(*args))
    np.testing.assert_array_equal(read_audio(path)[0], read_audio(content)[0])
    assert len(loop_calls) == 1
    rng = np.random.default_rng(0)
    for start in rng.integers(5000, 40_000, 12):
        damage = rng.bytes(size) if (size := int(rng.integers(1, 2000))) % 2 else bytes(size)
        path.write_bytes(damaged_content := content[:start] + damage + content[start + size :])
        np.testing.assert_array_equal(read_audio(path)[0], read_audio(damaged_content)[0])
