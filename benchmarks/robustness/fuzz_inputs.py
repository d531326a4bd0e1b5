"""Run commands on mutated audio, tables, models, exports and classes of `sounds`, with limited memory and time.

    python -m benchmarks.robustness.fuzz_inputs [CASE_COUNT [SEED]]

It requires Linux. The test suite's helpers generate the original audio files. A case fails if its command
raises, crashes, hangs or runs out of memory. Its input is then saved in `results/fuzz`.
"""

import io
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

if __name__ == "__main__":  # OpenBLAS reads its variable when numpy is imported.
    os.environ |= {"HEARABOUTS_CORES": "1", "OPENBLAS_NUM_THREADS": "1", "HEARABOUTS_QUIET": "1"}

import hearabouts
import hearabouts.cli.check
import hearabouts.cli.evaluate
import hearabouts.cli.predict
import hearabouts.cli.survey
import hearabouts.survey.pipeline
from hearabouts.cli import main as run_cli
from hearabouts.inference.sounds import DEFINITION_PATH
from tests.helpers import encode_audio, generate_noise, write_audio

MODEL_PATH = Path(__file__).parents[2] / "tests/fixtures/format-1.hear"
FIXTURE_PATHS = [MODEL_PATH, *sorted(MODEL_PATH.parent.glob("format-2/*.hear"))]
MEMORY_LIMIT_BYTES, TIMEOUT_SECONDS = 2 << 30, 20
SOUNDFILE_FORMATS = [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("WAVEX", "PCM_24"), ("RF64", "PCM_24"), ("FLAC", "PCM_16")]
SOUNDFILE_FORMATS += [("AIFF", "PCM_16"), ("W64", "PCM_16"), ("CAF", "PCM_16"), ("OGG", "VORBIS")]
FFMPEG_FORMATS = [("mp3", "libmp3lame"), ("ipod", "aac"), ("adts", "aac"), ("ogg", "libopus"), ("webm", "libopus")]
ANNOTATIONS = (
    "0.1\t0.9\towl\n\\\t300\t2000\n0.5\t1.4\train\n",
    "Selection\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tSpecies\n"
    "1\t0.1\t0.9\t0.snd\t0.1\towl\n2\t2.0\t2.9\t1.snd\t0.5\train\n",
)
TEXT_TOKENS = [b'"', b",", b";", b"\t", b"\n", b"\r", b"\0", b"-1", b"0"]
TEXT_TOKENS += [b"1e999", b"nan", b"null", b"9" * 30, b"..", b"\xff"]


def mutate_bytes(content: bytes, rng: random.Random, is_text: bool = False) -> bytes:
    mutated = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        offset = rng.randrange(min(len(mutated), rng.choice((64, 400, 10**9))) + 1)
        offset = rng.choice((offset, offset, len(mutated) - offset))
        span = rng.choice((1, 1, 2, 4, 40))
        token = rng.choice(TEXT_TOKENS) if is_text else rng.choice((rng.randbytes(span), bytes(span), b"\xff" * span))
        replaced_length = rng.choice((len(token),) * 6 + (0, 3 * span, len(mutated)))
        mutated[offset : offset + replaced_length] = token
    return bytes(mutated)


def mutate_model(path: Path, rng: random.Random) -> bytes:
    """Usually mutate one member and rebuild the archive, because its checksums reject any other mutation."""
    if rng.random() < 0.2:
        return mutate_bytes(path.read_bytes(), rng)
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as source_archive, zipfile.ZipFile(buffer, "w") as mutated_archive:
        mutated_name = rng.choice(("card.json", rng.choice(source_archive.namelist())))
        for name in source_archive.namelist():
            content = source_archive.read(name)
            if name == mutated_name == "card.json" and rng.random() < 0.7:
                digit_offsets = [
                    offset for offset, byte in enumerate(content[: content.index(b'"settings"')]) if chr(byte).isdigit()
                ]
                offset = rng.choice(digit_offsets)
                content = (
                    content[:offset] + rng.choice((b"0", b"1", b"9", b"99", b"99999", b"-1")) + content[offset + 1 :]
                )
            elif name == mutated_name:
                content = mutate_bytes(content, rng, name.endswith("json"))
            mutated_archive.writestr(name, content)
    return buffer.getvalue()


def run_with_limits(command: list[object]) -> str:
    """Run `command` in a forked process with limited memory and time, and return how it ended."""
    if not (child_pid := os.fork()):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        signal.alarm(TIMEOUT_SECONDS)
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                os._exit(run_cli(list(map(str, command))))
        except BaseException:
            traceback.print_exc(-3)
            os._exit(99)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    return {0: "done", 1: "refused", 99: "traceback", -signal.SIGALRM: "hang"}.get(status, f"crash {status}")


def main(directory: Path, case_count: int = 2000, seed: int = 0) -> int:
    os.environ["HEARABOUTS_CACHE"] = str(directory / "cache")
    audio_paths = [
        write_audio(directory / f"{index}.snd", generate_noise(1.5, seed=index), format=container, subtype=subtype)
        for index, (container, subtype) in enumerate(SOUNDFILE_FORMATS)
    ]
    audio_paths += [
        encode_audio(directory / f"{container}.snd", generate_noise(1.5, 48_000), 48_000, container, codec)
        for container, codec in FFMPEG_FORMATS
    ]
    shutil.copy(directory / "0.snd", directory / "recorder.snd")
    with (directory / "recorder.snd").open("r+b") as file:  # GUANO's chunk follows the samples.
        text = b"GUANO|Version: 1.0\nTimestamp: 2026-05-01T05:00:00+02:00\nLoc Position: 61.5 23.8\nModel: SM4\n "
        size = file.seek(0, os.SEEK_END) + file.write(b"guan" + len(text).to_bytes(4, "little") + text)
        file.seek(4)
        file.write((size - 8).to_bytes(4, "little"))
    audio_paths.insert(1, directory / "recorder.snd")
    rows = [
        f"{index}.snd,{'park' if index % 2 else 'tram'},phone,g{index},{'test' if index % 3 else 'train'},1,0,1.2"
        for index in range(6)
    ]
    manifest = "\n".join(["file,label,device,group,split,fold,start,end", *rows])
    hearabouts.load(MODEL_PATH).predict(audio_paths[-1])  # Imports the libraries once, before the forks.
    hearabouts.export(MODEL_PATH.parent / "format-2/default.hear", export_path := directory / "model.onnx")
    result_counts: Counter[tuple[str, str]] = Counter()
    for case_index in range(case_count):
        rng, kind = (
            random.Random(f"{seed} {case_index}"),
            ("audio", "audio", "manifest", "annotation", "model", "export", "classes")[case_index % 7],
        )
        case_path = directory / f"case-{seed}-{case_index}.{kind}"
        if kind == "audio":
            case_path.write_bytes(mutate_bytes(rng.choice(audio_paths).read_bytes(), rng))
            command = ["predict", MODEL_PATH, case_path, *rng.choice(([], ["--timeline"]))]
            if rng.random() < 0.3:
                command = ["survey", MODEL_PATH, case_path, "--include-audio", "--out", directory / "survey"]
        elif kind == "annotation":
            case_path = directory / f"0.snd.case-{seed}-{case_index}.txt"
            case_path.write_bytes(mutate_bytes(rng.choice(ANNOTATIONS).encode(), rng, is_text=True))
            command = ["check", case_path, *rng.choice(([], ["--complete-annotations"]))]
        elif kind == "manifest":
            case_path.write_bytes(
                mutate_bytes(manifest.encode(rng.choice(("utf-8", "utf-8", "utf-16"))), rng, is_text=True)
            )
            command = rng.choice((["check", case_path], ["evaluate", MODEL_PATH, case_path]))
        elif kind == "classes":
            case_path = case_path.with_suffix(".toml")
            case_path.write_bytes(mutate_bytes(DEFINITION_PATH.read_bytes(), rng, is_text=True))
            command = ["predict", case_path, audio_paths[0]]
        else:
            original_path = export_path if kind == "export" else rng.choice(FIXTURE_PATHS)
            content = original_path.read_bytes()
            case_path.write_bytes(mutate_bytes(content, rng) if kind == "export" else mutate_model(original_path, rng))
            command = ["predict", case_path, audio_paths[0], *rng.choice(([], ["--timeline"]))]
        result_counts[kind, result := run_with_limits(command)] += 1
        if result not in ("done", "refused"):
            Path("results/fuzz").mkdir(parents=True, exist_ok=True)
            print(result, shutil.copy(case_path, "results/fuzz"), flush=True)
        case_path.unlink()
    for (kind, result), count in sorted(result_counts.items()):
        print(f"{kind}: {count} {result}")
    return any(result not in ("done", "refused") for _, result in result_counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        sys.exit(main(Path(working_directory), *map(int, sys.argv[1:])))
