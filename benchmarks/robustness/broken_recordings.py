"""Count the generated faults that get a scene, and the real clips that are taken for faults.

python -m benchmarks.robustness.broken_recordings MODEL REAL_AUDIO...
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile

import hearabouts
from benchmarks.common.faults import KINDS, SAMPLE_RATES, generate_fault
from hearabouts.inference.runtime import start_session

FAULT_COUNT = 100


def main(model_path: str, *real_paths: str) -> None:
    model, rng = hearabouts.load(model_path), np.random.default_rng(17)
    with tempfile.TemporaryDirectory() as directory:
        for index in range(FAULT_COUNT):
            kind, sample_rate = KINDS[index % len(KINDS)], int(rng.choice(SAMPLE_RATES))
            samples = generate_fault(kind, rng.uniform(1, 12), sample_rate, rng)
            soundfile.write(Path(directory, f"{index}-{kind}.wav"), samples, sample_rate, "PCM_24")
        print(
            "Generated faults:",
            dict(Counter(result.status for result in model.predict_files(directory, progress=False))),
        )
        hearabouts.export(model, export_path := Path(directory, "model.onnx"))
        session, accepted_kinds = start_session(export_path.read_bytes()), Counter()
    for index in range(FAULT_COUNT):
        samples = generate_fault(
            kind := KINDS[index % len(KINDS)], rng.uniform(1, 12), model.card.frontend.sample_rate, rng
        )
        accepted_kinds[kind] += not session.run(["is_unknown"], {"samples": samples})[0]
    print("Faults that the export gives a scene:", dict(+accepted_kinds))
    for path in real_paths:
        results = list(model.predict_files(path, progress=False))
        flags = Counter(flag for result in results for flag in result.quality_flags)
        print(f"{path}:", dict(Counter(result.status for result in results)), dict(flags))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
