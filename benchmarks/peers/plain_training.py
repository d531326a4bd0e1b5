"""Train `baseline`, `mcd` or `lcnn` with librosa and eager PyTorch. It is the peer of `benchmarks.speed.training`.

    python -m benchmarks.peers.plain_training train MANIFEST RECIPE EPOCHS WEIGHTS [SEED]
    python -m benchmarks.peers.plain_training test MANIFEST RECIPE 0 WEIGHTS

The manifest has the columns file, label, device and split. Features are computed once and kept in memory.
It shares no code with hearabouts, so that it is an independent reference. `test` prints a DCASE submission.
"""

import os

if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Otherwise its threads contend with torch's.

import copy
import csv
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import librosa
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def compute_features(file: str, is_lcnn: bool) -> np.ndarray:
    samples, sample_rate = librosa.load(file, sr=44_100)
    stft_options = {"sr": sample_rate, "n_fft": 2048, "win_length": 1764, "hop_length": 882, "window": "hamming"}
    if is_lcnn:
        samples = np.append(samples[0], samples[1:] - 0.97 * samples[:-1])
        return librosa.feature.melspectrogram(y=samples, n_mels=128, htk=True, norm=None, **stft_options)[:, :-1]
    return np.log(librosa.feature.melspectrogram(y=samples, n_mels=40, power=1, **stft_options)[:, :-1] + 2.2e-16)


class MaxFeatureMap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.max(*x.chunk(2, 1))


class Cbam(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(channel_count, channel_count // 16), nn.ReLU(), nn.Linear(channel_count // 16, channel_count)
        )
        self.conv = nn.Sequential(nn.Conv2d(2, 1, 7, padding=3, bias=False), nn.BatchNorm2d(1))

    def forward(self, x: Tensor) -> Tensor:
        x = x * torch.sigmoid(self.mlp(x.mean((2, 3))) + self.mlp(x.flatten(2).max(2).values))[..., None, None]
        return x * torch.sigmoid(self.conv(torch.stack([x.max(1).values, x.mean(1)], 1)))


class Model(nn.Module):
    def __init__(self, recipe: str, frame_count: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("statistics", torch.zeros(2, 40, 1))
        self.is_lcnn = recipe == "lcnn"
        if self.is_lcnn:
            pool = nn.MaxPool2d(2, ceil_mode=True)

            def build_block(in_channels: int, out_channels: int) -> list[nn.Module]:
                pointwise_layers = [
                    nn.Conv2d(in_channels, 2 * in_channels, 1),
                    MaxFeatureMap(),
                    nn.BatchNorm2d(in_channels),
                ]
                return [
                    *pointwise_layers,
                    nn.Conv2d(in_channels, 2 * out_channels, 3, padding=1),
                    MaxFeatureMap(),
                    Cbam(out_channels),
                ]

            self.generator = nn.Sequential(
                nn.Conv2d(1, 64, (7, 3), padding=(1, 7)), MaxFeatureMap(), pool,
                *build_block(32, 48), pool, nn.BatchNorm2d(48), *build_block(48, 64), pool,
                *build_block(64, 32), nn.BatchNorm2d(32), *build_block(32, 32), pool,
                nn.Flatten(), nn.Dropout(0.5), nn.Linear(4352, 160), MaxFeatureMap(),
            )  # fmt: skip
            self.heads = nn.ModuleList([nn.Linear(80, class_count)])
            return
        norm = nn.BatchNorm2d if recipe == "baseline" else nn.Identity
        self.generator = nn.Sequential(
            nn.Conv2d(1, 32, 7, padding=3), norm(32), nn.ReLU(), nn.MaxPool2d(5), nn.Dropout(0.3),
            nn.Conv2d(32, 64, 7, padding=3), norm(64), nn.ReLU(), nn.MaxPool2d((4, frame_count // 5)),
            nn.Dropout(0.3), nn.Flatten(),
        )  # fmt: skip
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 100), nn.ReLU(), nn.Dropout(0.3), nn.Linear(100, class_count))
            for _ in range(2 if recipe == "mcd" else 1)
        )

    def normalize_inputs(self, x: Tensor) -> Tensor:
        mean, deviation = (x.mean(3, True), x.std(3, keepdim=True) + 1e-10) if self.is_lcnn else self.statistics
        return (x - mean) / deviation

    def forward(self, x: Tensor) -> list[Tensor]:
        embedding = self.generator(x)
        return [head(embedding) for head in self.heads]

    @torch.no_grad()
    def predict_labels(self, x: Tensor) -> Tensor:
        self.eval()
        crops = (
            [x[..., start : start + 250] for start in np.linspace(0, x.shape[3] - 250, 3, dtype=int)]
            if self.is_lcnn
            else [x]
        )
        probabilities = [
            torch.cat([sum(self(self.normalize_inputs(batch))).softmax(1) for batch in crop.split(32)])
            for crop in crops
        ]
        self.train()
        return sum(probabilities).argmax(1)


def iter_batches(x: Tensor, y: Tensor, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    for indices in torch.randperm(len(x)).split(batch_size):
        yield x[indices], y[indices]


def backward_and_step(model: Model, loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


def train_lcnn(model: Model, x: Tensor, y: Tensor, epoch_count: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, nesterov=True, weight_decay=1e-3)
    scheduler, rng = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 80), np.random.default_rng(0)
    for _ in range(epoch_count):
        for clips, labels in iter_batches(x, y, 24):
            starts = rng.integers(x.shape[3] - 249, size=len(clips))
            crops = model.normalize_inputs(
                torch.stack([clip[..., start : start + 250] for clip, start in zip(clips, starts, strict=True)])
            )
            for crop in crops:
                masked_band_count, masked_frame_count = rng.integers(28), rng.integers(101)
                crop.narrow(1, rng.integers(129 - masked_band_count), masked_band_count).zero_()
                crop.narrow(2, rng.integers(251 - masked_frame_count), masked_frame_count).zero_()
            weight, permutation = rng.beta(0.1, 0.1), torch.randperm(len(crops))
            (logits,) = model(weight * crops + (1 - weight) * crops[permutation])
            loss = weight * cross_entropy(logits, labels) + (1 - weight) * cross_entropy(logits, labels[permutation])
            backward_and_step(model, loss, optimizer)
        scheduler.step()


def train_cnn(model: Model, x: Tensor, y: Tensor, is_source: Tensor, validation: tuple, epoch_count: int) -> None:
    model.statistics[:, :, 0] = torch.stack([x.mean((0, 1, 3)), x.std((0, 1, 3))])
    x = model.normalize_inputs(x)
    generator_optimizer = torch.optim.Adam(model.generator.parameters())
    head_optimizer = torch.optim.Adam(model.heads.parameters())
    is_mcd, best_accuracy, best_state = len(model.heads) == 2, -1.0, None
    x_source, y_source = (x[is_source], y[is_source]) if is_mcd else (x, y)
    x_target, y_target = x[~is_source], y[~is_source]

    def compute_label_loss(logits: list[Tensor], labels: Tensor) -> Tensor:
        return sum(cross_entropy(head_logits, labels) for head_logits in logits)

    def compute_discrepancy(logits: list[Tensor]) -> Tensor:
        return (logits[0].softmax(1) - logits[1].softmax(1)).abs().mean()

    for _ in range(epoch_count):
        for inputs, labels in iter_batches(x_source, y_source, 64):
            backward_and_step(model, compute_label_loss(model(inputs), labels), generator_optimizer, head_optimizer)
            if is_mcd:
                target, target_labels = next(iter_batches(x_target, y_target, round(19 * len(inputs) / 64) or 1))
                loss = compute_label_loss(model(inputs), labels) - compute_discrepancy(model(target))
                backward_and_step(model, loss, head_optimizer)
                for _ in range(2):
                    logits = model(target)
                    loss = compute_discrepancy(logits) + compute_label_loss(logits, target_labels)
                    backward_and_step(model, loss, generator_optimizer)
        if (accuracy := (model.predict_labels(validation[0]) == validation[1]).float().mean()) >= best_accuracy:
            best_accuracy, best_state = accuracy, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)


def main(command: str, manifest: str, recipe: str, epoch_count: str, weights_path: str, seed: str = "0") -> None:
    with Path(manifest).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["label"] for row in rows})
    frame_count = round(50 * np.median([librosa.get_duration(path=row["file"]) for row in rows[:200]]))

    def load_split(split: str) -> tuple[Tensor, Tensor, list[dict[str, str]]]:
        split_rows = [row for row in rows if row["split"] == split]
        spectrograms = [
            compute_features(row["file"], recipe == "lcnn").take(range(frame_count), axis=1, mode="wrap")
            for row in split_rows
        ]
        labels = torch.tensor([classes.index(row["label"]) for row in split_rows])
        return torch.from_numpy(np.stack(spectrograms)).float()[:, None], labels, split_rows

    torch.manual_seed(int(seed))
    model = Model(recipe, frame_count, len(classes))
    x, y, split_rows = load_split(command)
    if command == "test":
        model.load_state_dict(torch.load(weights_path))
        for row, index in zip(split_rows, model.predict_labels(x), strict=True):
            print(row["file"], classes[index], sep="\t")
        return
    if recipe == "lcnn":
        train_lcnn(model, x, y, int(epoch_count))
    else:
        source_device = Counter(row["device"] for row in split_rows).most_common(1)[0][0]
        is_source = torch.tensor([row["device"] == source_device for row in split_rows])
        train_cnn(model, x, y, is_source, load_split("validation"), int(epoch_count))
    torch.save(model.state_dict(), weights_path)


if __name__ == "__main__":
    if len(sys.argv) not in (6, 7):
        sys.exit(__doc__)
    main(*sys.argv[1:])
