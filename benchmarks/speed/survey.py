"""Time `survey sounds` against a librosa and LiteRT script, and then `search` and `suggest` on the same card.

    python -m benchmarks.speed.survey DATA HOURS... [--no-peer]

The card has ten sites, with hard links to one 24-bit WAV file of 10 minutes at 48 kHz. The first card's survey is also
killed halfway and resumed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.common.audio import SAMPLE_RATE, concatenate_clips, write_audio, write_long_audio
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row
from hearabouts.encoders import yamnet
from hearabouts.encoders.files import get_encoder_directory

FILES_PER_HOUR, SITE_COUNT = 6, 10


def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("hours", type=float, nargs="+")
    parser.add_argument("--no-peer", action="store_true")
    args, yamnet_path = parser.parse_args(), get_encoder_directory() / yamnet.FILE.name
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "HEARABOUTS_ENCODER_DIRECTORY": str(yamnet_path.parent)}
    samples = concatenate_clips(args.data)
    source = write_long_audio(directory / "source.wav", samples, 1 / FILES_PER_HOUR)
    query = write_audio(directory / "query.wav", samples[: 3 * SAMPLE_RATE])
    print_row("Hours", "`survey`, s", "Memory, MB", "Page, MB", "Script, s", "Ratio", "Again", "`search`", "`suggest`")
    for hours in args.hours:
        card, cache = directory / f"card {hours}", directory / f"cache {hours}"
        for index in range(round(hours * FILES_PER_HOUR)):
            (site := card / f"site {index % SITE_COUNT}").mkdir(parents=True, exist_ok=True)
            time = datetime(2026, 5, 1) + timedelta(hours=index // SITE_COUNT)
            (site / f"{time:%Y%m%d_%H%M%S}.wav").hardlink_to(source)
        command = (*HEARABOUTS_COMMAND, "survey", "sounds", card, "--out", directory / "out")
        survey = measure_process(*command, cache_directory=cache)
        cells = [
            f"{survey.seconds:.1f}",
            f"{survey.peak_megabytes:.0f}",
            f"{(directory / 'out/report.html').stat().st_size / 1e6:.1f}",
        ]
        later_commands = (
            command,
            (*HEARABOUTS_COMMAND, "search", "sounds", query, card),
            (*HEARABOUTS_COMMAND, "suggest", "sounds", card, "--out", directory / "labels.csv"),
        )
        later_cells = [f"{measure_process(*later, cache_directory=cache).seconds:.1f}" for later in later_commands]
        peer_cells = ["", ""]
        if not args.no_peer:
            peer = measure_process(
                sys.executable, "-m", "benchmarks.peers.plain_tagging", yamnet_path, card, cache_directory=cache
            )
            peer_cells = [f"{peer.seconds:.1f}", f"{peer.seconds / survey.seconds:.2f}"]
        print_row(f"{hours:g}", *cells, *peer_cells, *later_cells)
        if hours == args.hours[0]:
            table, environment = (
                (directory / "out/label_durations.csv").read_bytes(),
                os.environ | {"HEARABOUTS_CACHE": str(directory / "killed")},
            )
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, env=environment, timeout=survey.seconds / 2, capture_output=True, check=True)
            resumed = measure_process(*command, cache_directory=directory / "killed")
            is_equal = table == (directory / "out/label_durations.csv").read_bytes()
            print(f"Killed halfway, it took {resumed.seconds:.1f} s more. Its table is the same: {is_equal}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
