"""Predict with librosa and PyTorch, as an experienced user would. It is the peer of `benchmarks.speed.prediction`.

    python -m benchmarks.peers.plain_prediction MODEL AUDIO

It reuses the mel filters, processes one file on each core, batches a file's windows and uses channels-last memory.
Only the network's layers and weights come from hearabouts.
"""

import json
import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import librosa
import numpy as np
import safetensors.torch
import torch

from hearabouts.nn.classifier import Classifier
from hearabouts.training.recipes.loading import parse_recipe


class PlainPredictor:
    def __init__(self, model_path: str | Path) -> None:
        with zipfile.ZipFile(model_path) as archive:
            card, weights = json.loads(archive.read("card.json")), archive.read("weights.safetensors")
        recipe = parse_recipe(card["settings"])
        self.classes, self.frame_count, self.frontend = card["classes"], card["windowing"]["frames"], recipe.frontend
        self.network = Classifier(
            recipe.network,
            recipe.scaling,
            self.frontend,
            self.frame_count,
            len(self.classes),
            recipe.method.head_count,
        ).eval()
        tensors = safetensors.torch.load(weights)
        self.network.load_state_dict({name: tensors[name] for name in self.network.state_dict()})
        self.mel_filters = librosa.filters.mel(
            sr=self.frontend.sample_rate,
            n_fft=self.frontend.fft_size,
            n_mels=self.frontend.bands,
            fmin=self.frontend.lowest_hz,
            htk=self.frontend.mel_scale == "htk",
            norm="slaney" if self.frontend.equal_area else None,
        )

    def predict_file(self, path: Path) -> str:
        if path.suffix != ".m4a":
            return self.predict_samples(*librosa.load(path, sr=None))
        with av.open(str(path)) as file:  # librosa would start an ffmpeg process for each file
            samples = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1).mean(0)
            return self.predict_samples(samples, file.streams.audio[0].cctx.rate)

    def predict_samples(self, samples: np.ndarray, sample_rate: float) -> str:
        frontend = self.frontend
        samples = librosa.resample(samples, orig_sr=sample_rate, target_sr=frontend.sample_rate)
        sizes = {"n_fft": frontend.fft_size, "hop_length": frontend.hop_size, "win_length": frontend.window_size}
        spectrum = np.abs(librosa.stft(samples, window=frontend.window, **sizes))
        energies = (self.mel_filters @ (spectrum**2 if frontend.spectrum == "power" else spectrum)).T
        windows = np.resize(energies, (max(len(energies) // self.frame_count, 1), self.frame_count, frontend.bands))
        with torch.inference_mode():
            logits = torch.cat([self.network(batch)[0] for batch in torch.from_numpy(windows).split(8)])
            probabilities = logits.softmax(1)
        return self.classes[probabilities.mean(0).argmax()]


def main(model_path: str, audio_path: Path) -> None:
    predictor = PlainPredictor(model_path)
    files = sorted(audio_path.iterdir()) if audio_path.is_dir() else [audio_path]
    if len(files) > 1:
        torch.set_num_threads(1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for file, label in zip(files, pool.map(predictor.predict_file, files), strict=True):
            print(json.dumps({"file": str(file), "label": label}))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
