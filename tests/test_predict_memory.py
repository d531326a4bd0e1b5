"""The peak resident memory of prediction, which includes what onnxruntime, libsndfile and FFmpeg allocate.

The test runs this file as a script, so that no memory freed by other tests can absorb a leak.
"""

import json
import os
import re
import subprocess
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_audio, generate_noise, write_audio

import hearabouts
from hearabouts.inference import rescoring

MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"
SAMPLE_RATE = 8000
MINUTES = {"short": 2, "long": 11}
MAX_GROWTH_BYTES = 10e6  # Prefetching varies by about 4 MB. The long input has 17 MB more of float32 samples.


def read_peak_bytes():
    """`getrusage` would not do, since a child process inherits its parent's peak."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak_growth(directory):
    """Return, for each call, by how many bytes the long input raises the peak that the short inputs reached."""
    model = hearabouts.load(MODEL_PATH)
    rescoring._MAX_BUFFER_BYTES = 100_000  # The short input must fill the timeline's buffer too.

    def listen_to_file(path):
        with path.with_suffix(".raw").open("rb") as file:
            yield from model.listen(file, SAMPLE_RATE)

    calls = {
        "predict": lambda path: [model.predict(path.with_suffix(".aac"))],
        "timeline": lambda path: model.timeline(path.with_suffix(".wav")),
        "listen": listen_to_file,
    }
    growth_bytes = {}
    for length, minutes in MINUTES.items():
        for name, call in calls.items():
            initial_bytes = read_peak_bytes()
            (last_prediction,) = deque(call(directory / length), maxlen=1)
            assert last_prediction.end == pytest.approx(60 * minutes, rel=0.05)
            growth_bytes[name] = read_peak_bytes() - initial_bytes
    return growth_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_prediction_peak_resident_memory_is_independent_of_duration(tmp_path):
    samples = generate_noise(10, SAMPLE_RATE)
    contents = {  # Neither format has a file header, so copies can be concatenated.
        ".aac": encode_audio(tmp_path / "a.aac", samples, SAMPLE_RATE, "adts", "aac", 16_000).read_bytes(),
        ".raw": (samples * 2**15).astype("<i2").tobytes(),
    }
    for length, minutes in MINUTES.items():
        for suffix, content in contents.items():
            (tmp_path / f"{length}{suffix}").write_bytes(content * 6 * minutes)
        write_audio(tmp_path / f"{length}.wav", np.tile(samples, 6 * minutes), SAMPLE_RATE)
    environment = os.environ | {"HEARABOUTS_CORES": "2"}  # A single core would bypass the prefetching threads.
    growth_bytes = json.loads(subprocess.check_output([sys.executable, __file__, tmp_path], env=environment))
    assert max(growth_bytes.values()) < MAX_GROWTH_BYTES, growth_bytes


if __name__ == "__main__":
    print(json.dumps(measure_peak_growth(Path(sys.argv[1]))))
