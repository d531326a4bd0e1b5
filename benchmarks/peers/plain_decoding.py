"""Only decode, with FFmpeg in one process for each core. It is the limit for `benchmarks.speed.prediction`.

python -m benchmarks.peers.plain_decoding AUDIO
"""

import multiprocessing
import sys
from pathlib import Path

import av


def count_samples(path: Path) -> int:
    with av.open(str(path)) as container:
        return sum(frame.samples for frame in container.decode(audio=0))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    audio_path = Path(sys.argv[1])
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(count_samples, sorted(audio_path.iterdir()) if audio_path.is_dir() else [audio_path])
