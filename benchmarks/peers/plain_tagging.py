"""Tag recordings with librosa and LiteRT. It is the peer of `benchmarks.speed.survey`.

    python -m benchmarks.peers.plain_tagging YAMNET_FILE AUDIO_DIRECTORY

It processes one file on each core, with patches that do not overlap, and prints each file's top class.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from threading import get_ident

import librosa
import numpy as np
from ai_edge_litert.interpreter import Interpreter

PATCH_SAMPLE_COUNT = 15_600


@cache
def create_interpreter(content: bytes, _thread_id: int) -> Interpreter:
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    return interpreter


def tag_file(content: bytes, path: Path) -> int:
    interpreter, (samples, _), rows = create_interpreter(content, get_ident()), librosa.load(path, sr=16_000), []
    output_index = interpreter.get_output_details()[0]["index"]
    for patch in np.resize(samples, (max(len(samples) // PATCH_SAMPLE_COUNT, 1), PATCH_SAMPLE_COUNT)):
        interpreter.set_tensor(0, patch)
        interpreter.invoke()
        rows.append(interpreter.get_tensor(output_index))
    return int(np.mean(rows, axis=0).argmax())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        print(*pool.map(partial(tag_file, Path(sys.argv[1]).read_bytes()), sorted(Path(sys.argv[2]).rglob("*.wav"))))
