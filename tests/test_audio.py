"""Decoding files and arrays, channel selection, resampling and file discovery."""

import csv
import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import encode_audio, generate_noise, read_audio, write_audio
from hypothesis import given
from hypothesis import strategies as st

from hearabouts.audio.file_discovery import find_audio_files
from hearabouts.audio.mono import MonoStream
from hearabouts.audio.recording import open_array, open_file
from hearabouts.errors import AudioError

pytestmark = pytest.mark.usefixtures("unmuted_tones")


def convert_to_mono(samples, sample_rate, target_sample_rate=None, channel=None):
    stream = MonoStream(open_array(samples, sample_rate), target_sample_rate or sample_rate, channel)
    return np.concatenate(list(stream))


def generate_tone(frequency, sample_rate, seconds=1.0):
    times = np.arange(round(sample_rate * seconds)) / sample_rate
    return (0.5 * np.sin(2 * np.pi * frequency * times)).astype(np.float32)


def test_open_file_reference_formats_match_expected_values(reference_directory):
    with (reference_directory / "formats/expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 30
    for row in rows:
        path = reference_directory / "formats" / row["file"]
        if not row["sample_rate"]:
            with pytest.raises(AudioError, match=path.name):
                read_audio(path)
            continue
        samples, sample_rate = read_audio(path)
        expected_sample_rate = 48_000 if path.suffix == ".opus" else int(row["sample_rate"])  # Opus decodes to 48 kHz
        assert (sample_rate, samples.shape[1]) == (expected_sample_rate, int(row["channels"])), path
        assert len(samples) / sample_rate == pytest.approx(float(row["seconds"]), abs=1e-6), path
        rms = np.sqrt(np.mean(samples.mean(axis=1, dtype=float) ** 2))
        assert rms == pytest.approx(float(row["rms"]), rel=1e-3, abs=1e-9), path


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"format": "WAV", "subtype": subtype}
            for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE", "ULAW")
        ),
        {"format": "WAV", "subtype": "PCM_24", "endian": "BIG"},
        *({"format": file_format} for file_format in ("WAVEX", "RF64", "W64", "FLAC", "AIFF")),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["clip.MP3", "clip.raw"])
def test_open_file_lossless_format_ignores_extension(tmp_path, options, name):
    if options.get("endian") and name.endswith("raw"):
        name = "clip"
    path = write_audio(tmp_path / "written", generate_noise(), **options).rename(tmp_path / name)
    np.testing.assert_allclose(read_audio(path)[0][:, 0], generate_noise(), atol=0.01)


@pytest.mark.parametrize(
    ("container_format", "codec", "sample_rate", "bit_rate"),
    [
        ("mp3", "libmp3lame", 48_000, 128_000),
        ("ipod", "aac", 44_100, 128_000),
        ("adts", "aac", 44_100, 128_000),
        ("ogg", "libopus", 48_000, 64_000),
        ("webm", "libopus", 48_000, 64_000),
    ],
)
def test_open_file_lossy_format_ignores_wav_extension(tmp_path, container_format, codec, sample_rate, bit_rate):
    signal = generate_tone(440, sample_rate, 2) + generate_noise(2, sample_rate) / 10
    path = encode_audio(tmp_path / "misnamed.wav", signal, sample_rate, container_format, codec, bit_rate)
    samples, decoded_rate = read_audio(path)
    assert len(samples) / decoded_rate == pytest.approx(2, abs=0.06)
    assert np.abs(np.fft.rfft(samples[decoded_rate // 2 :][:decoded_rate, 0])).argmax() == 440


@pytest.mark.parametrize("stated_size", [0, 1000, 10**9, 0xFFFFFFFF])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_open_file_wrong_header_size_loses_no_samples(tmp_path, stated_size, subtype):
    path = write_audio(tmp_path / "wrong_size.wav", generate_noise(), subtype=subtype)
    content = bytearray(path.read_bytes())
    for offset in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, offset, stated_size)
    path.write_bytes(content)
    np.testing.assert_allclose(read_audio(path)[0][:, 0], generate_noise(), atol=1e-4)


def test_open_file_trailing_metadata_is_not_decoded(tmp_path):
    path = write_audio(tmp_path / "tagged.wav")
    path.write_bytes(path.read_bytes() + b"LIST" + struct.pack("<I", 5000) + bytes(5000))
    assert len(read_audio(path)[0]) == 16_000


def test_open_file_wav_size_wrapped_at_4_gib_reads_all_frames(tmp_path):
    path = write_audio(tmp_path / "long.wav", np.zeros((100, 8)), 48_000, subtype="FLOAT")
    with path.open("r+b") as file:  # The file is sparse, and its size modulo 2**32 is unchanged.
        file.seek(2**32 - 32, os.SEEK_END)
        file.write(np.full(8, 0.5, np.float32).tobytes())
    frame_count = 0
    for block in open_file(path).blocks:
        frame_count += len(block)
    path.unlink()
    assert (frame_count, block[-1, 0]) == (100 + 2**27, 0.5)


@pytest.mark.parametrize("damage", [(2, 0), (400, 0), (400, 255), (3000, 0)], ids=str)
@pytest.mark.parametrize(
    ("container_format", "codec"),
    [("mp3", "libmp3lame"), ("flac", "flac"), ("ogg", "libopus"), ("adts", "aac"), ("ac3", "ac3")],
)
def test_open_file_corrupt_packet_preserves_later_times(tmp_path, container_format, codec, damage):
    sample_rate, (byte_count, fill_value) = 48_000, damage
    samples = generate_noise(12, sample_rate) * 0.05
    samples[10 * sample_rate] = 0.95
    path = encode_audio(tmp_path / "damaged", samples, sample_rate, container_format, codec)
    intact_samples, _ = read_audio(path)
    with av.open(str(path)) as container:
        start = next(packet.pos for packet in container.demux() if packet.pts * packet.time_base > 4 and packet.pos)
    content = bytearray(path.read_bytes())
    content[start : start + byte_count] = bytes([fill_value]) * byte_count
    path.write_bytes(content)
    damaged_samples, _ = read_audio(path)
    delay_frame_count = {"adts": 1024, "ac3": 256}.get(container_format, 0)  # These cannot state their encoder's delay.
    impulse_seconds = 8 + np.abs(damaged_samples[8 * sample_rate :, 0]).argmax() / sample_rate
    assert impulse_seconds == pytest.approx(10 + delay_frame_count / sample_rate, abs=0.002)
    assert len(damaged_samples) / sample_rate == pytest.approx(len(intact_samples) / sample_rate, abs=0.03)


@pytest.mark.parametrize(("container_format", "codec"), [("mp3", "libmp3lame"), ("adts", "aac")])
def test_open_file_tag_between_concatenated_files_inserts_no_silence(tmp_path, container_format, codec):
    path = encode_audio(tmp_path / "concatenated", generate_noise(3, 48_000), 48_000, container_format, codec)
    id3_tag = b"ID3\3\0\0\0\2\0\0" + bytes(2 << 14)
    path.write_bytes((id3_tag + path.read_bytes()) * 2)
    assert len(read_audio(path)[0]) / 48_000 == pytest.approx(6, abs=0.15)


def test_open_file_invalid_file_raises_with_name_and_cause(tmp_path):
    write_audio(tmp_path / "real.wav")
    contents = {
        "empty.wav": (b"", "is empty"),
        "text.mp3": (b"just some notes\n" * 100, "not audio"),
        "header.wav": ((tmp_path / "real.wav").read_bytes()[:44], "no samples"),
    }
    for name, (content, cause) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(AudioError, match=f"{name}: .*{cause}"):
            read_audio(tmp_path / name)


@pytest.mark.parametrize("has_audio", [True, False])
def test_open_file_video_decodes_audio_track_or_raises(tmp_path, has_audio):
    with av.open(str(tmp_path / "video.mp4"), "w") as container:
        video_stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
        if has_audio:
            audio_stream = container.add_stream("aac", rate=16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(generate_tone(500, 16_000)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*audio_stream.encode(frame), *audio_stream.encode(None)])
        container.mux([*video_stream.encode(av.VideoFrame(32, 32, "yuv420p")), *video_stream.encode(None)])
    if has_audio:
        assert read_audio(tmp_path / "video.mp4")[0].std() == pytest.approx(0.5**1.5, rel=0.05)
    else:
        with pytest.raises(AudioError, match="no audio track"):
            read_audio(tmp_path / "video.mp4")


@pytest.mark.parametrize("sample_rate", [8000, 22_050, 96_000, 384_000])
def test_mono_stream_resampling_preserves_passband_without_aliasing(sample_rate):
    samples = convert_to_mono(generate_tone(1000, sample_rate), sample_rate, 32_000)
    assert samples.std() == pytest.approx(0.5**1.5, rel=0.01)
    if sample_rate > 44_000:
        assert convert_to_mono(generate_tone(21_000, sample_rate), sample_rate, 32_000)[1000:-1000].std() < 1e-4


@given(channel_count=st.integers(2, 8), active_index=st.integers(0, 7), offset=st.floats(-0.5, 0.5))
def test_mono_stream_selects_only_active_channel(channel_count, active_index, offset):
    samples = np.full((16_000, channel_count), offset, np.float32)
    samples[:, active_index % channel_count] = generate_noise()
    np.testing.assert_allclose(convert_to_mono(samples, 16_000), convert_to_mono(generate_noise(), 16_000), atol=1e-7)


def test_mono_stream_opposite_phase_does_not_cancel():
    stereo = np.stack([generate_noise(), -generate_noise()], axis=1)
    assert convert_to_mono(stereo, 16_000).std() == pytest.approx(0.1, rel=0.05)


def test_mono_stream_explicit_channel_is_selected_or_raises():
    stereo = np.stack([generate_noise(), generate_noise(seed=1) / 10])
    assert convert_to_mono(stereo, 16_000, channel=2).std() == pytest.approx(0.01, rel=0.05)
    with pytest.raises(AudioError, match="no channel 3"):
        convert_to_mono(stereo, 16_000, channel=3)


def test_mono_stream_switches_channel_after_dropout():
    samples = np.stack([generate_noise(30), generate_noise(30, seed=1) / 2], axis=1)
    samples[130_000:, 0] = 0
    assert convert_to_mono(samples, 16_000)[-16_000:].std() == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize(("switch_second", "channel", "expected_index"), [(3, None, 1), (7, None, 0), (7, 2, 1)])
def test_quality_log_channel_after_switch_is_most_used_channel(switch_second, channel, expected_index):
    samples = np.stack([generate_noise(10), generate_noise(10, seed=1) / 2], axis=1)
    samples[switch_second * 16_000 :, 0] = 0
    stream = MonoStream(open_array(samples, 16_000), 16_000, channel)
    list(stream)
    assert stream.quality_log.summarize_range(0, 10).channel == expected_index + 1


def test_quality_log_channel_ignores_digital_silence():
    samples = np.zeros((160_000, 2), np.float32)
    samples[-16_000:, 1] = generate_noise()
    list(stream := MonoStream(open_array(samples, 16_000), 16_000))
    assert stream.quality_log.summarize_range(0, stream.seconds).channel == 2


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 88_200)), r"shape \(4, 88200\).*Model.predict_batch.*samples.T"),
        ([generate_noise()] * 3, r"shape \(3, 16000\).*Model.predict_batch"),
        ([generate_noise(1), generate_noise(2)], "unequal length.*Model.predict_batch"),
        (np.zeros((4, 1, 16_000)), r"\(4, 1, 16000\).*Model.predict_batch"),
        (["a.wav", "b.wav"], "Model.predict_files"),
        ([Path("a.wav")], "Model.predict_files"),
        (map(Path, ["a.wav"]), "Model.predict_files"),
        (b"RIFF", "non-numeric bytes"),
    ],
)
def test_open_array_rejects_batches_and_paths(array, message):
    with pytest.raises(AudioError, match=message):
        open_array(array, 16_000)


def test_open_array_accepts_plausible_channel_layouts():
    for shape, channel_count in {(1, 8000): 1, (2, 8000): 2, (8000, 1): 1, (8000, 6): 6}.items():
        assert open_array(np.zeros(shape), 8000).channel_count == channel_count
    assert open_array(np.zeros((6, 8000)), 8000, is_channel_selected=True).channel_count == 6


def test_open_array_scales_integers_as_pcm():
    np.testing.assert_allclose(
        convert_to_mono((generate_noise() * 2**15).astype(np.int16), 16_000),
        convert_to_mono(generate_noise(), 16_000),
        atol=1e-4,
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_mono_stream_nonfinite_sample_raises_with_time(tmp_path, value):
    samples = generate_noise()
    samples[8000] = value
    with pytest.raises(AudioError, match=r"bad.wav: NaN or infinite samples at 0.50 s"):
        list(MonoStream(open_file(write_audio(tmp_path / "bad.wav", samples, subtype="FLOAT")), 16_000))


def test_open_file_exceeding_limit_raises_before_decoding(tmp_path):
    long_path = write_audio(tmp_path / "long.wav", np.zeros(10), 1000, format="RF64", subtype="PCM_U8")
    content = bytearray(long_path.read_bytes())
    struct.pack_into("<QQQ", content, 20, *[32 * 86_400_000] * 3)
    long_path.write_bytes(content)
    os.truncate(long_path, content.index(b"data") + 8 + 32 * 86_400_000)  # The file is sparse.
    causes_by_path = {
        long_path: "longer than 31 days",
        write_audio(tmp_path / "high_sample_rate.wav", None, 1_000_000): "outside 1,000 to 768,000 Hz",
        write_audio(tmp_path / "many_channels.wav", np.zeros((100, 65))): "has 65 channels",
    }
    for path, cause in causes_by_path.items():
        with pytest.raises(AudioError, match=f"{path.name}: .*{cause}"):
            open_file(path)
    long_path.unlink()


def test_open_file_decodes_amr(tmp_path):
    """Each frame of the 12.2 kbit/s mode is a header byte and 31 more, and lasts 20 ms."""
    (tmp_path / "memo.wav").write_bytes(b"#!AMR\n" + (b"\x3c" + bytes(range(31))) * 100)
    samples, sample_rate = read_audio(tmp_path / "memo.wav")
    assert (sample_rate, len(samples), samples.any()) == (8000, 16_000, True)


def test_find_audio_files_yields_only_recordings(tmp_path):
    expected_paths = [write_audio(tmp_path / name, format="WAV") for name in ("A.WAV", "no_extension", "sub/b.wav")]
    for name in ("._A.WAV", ".DS_Store", "Thumbs.db", "notes.txt", "__MACOSX/c.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not audio")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list(find_audio_files(tmp_path)) == expected_paths


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize(("channel_count", "file_format"), [(1, "WAV"), (3, "WAVEX"), (2, "RF64")])
def test_open_file_integer_wav_equals_libsndfile_exactly(tmp_path, subtype, channel_count, file_format):
    samples = np.random.default_rng(0).uniform(-1.1, 1.1, (140_001, channel_count)).clip(-1, 1)
    path = write_audio(tmp_path / "a.wav", samples, 8000, subtype=subtype, format=file_format)
    np.testing.assert_array_equal(read_audio(path)[0], soundfile.read(path, dtype="float32", always_2d=True)[0])
