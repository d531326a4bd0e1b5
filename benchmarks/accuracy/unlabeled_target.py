"""Measure MCD and its distillation with many unlabeled target clips, on `default`'s network and on YAMNet's embeddings.

    python -m benchmarks.accuracy.unlabeled_target DATA WORKING_DIRECTORY [--real-devices] [--effort X]

No test clip is read. The training clips of fold 1 are divided by group into thirds, and each gives one cut:

- By default, two thirds are the labeled source. Every clip is also recorded by one random device for each cut, without
  its label, and the remaining third of those is scored.
- With `--real-devices`, one third is the labeled source. The other phones' clips are the unlabeled target.

The scored clips are among the unlabeled ones, as when a user adapts to the recordings that need labels.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

import hearabouts
from benchmarks.common.audio import read_mono, write_audio
from benchmarks.common.comparison import find_main_device
from benchmarks.common.measurement import print_row
from benchmarks.datasets.validation_devices import SAMPLE_RATE, split_into_thirds
from hearabouts.data.dataset import Clip, Dataset
from hearabouts.data.features import load_features
from hearabouts.data.recorders import Recorder
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd
from hearabouts.nn import InputShape, Network
from hearabouts.nn.classifier import Classifier
from hearabouts.nn.config import Scaling
from hearabouts.training.adaptation.head_tuning import load_reference_embeddings
from hearabouts.training.batches import Batch
from hearabouts.training.embedding import WindowEmbedder
from hearabouts.training.examples import Example
from hearabouts.training.head_fitting import encode_one_hot
from hearabouts.training.learner import Learner
from hearabouts.training.methods.base import Method, Supervised
from hearabouts.training.methods.distillation import KdMcd
from hearabouts.training.methods.mcd import Mcd
from hearabouts.training.pipeline import load_or_train_model
from hearabouts.training.training_data import prepare_training_data

TEMPERATURE = 2.0
NETWORK_SETTINGS = {
    "default": [],
    "default, mcd": ["method=mcd"],
    "default, kd-mcd": ["method=kd-mcd", f"method.temperature={TEMPERATURE}"],
}
WINDOWS_PER_CLIP, EMBEDDING_STEP_COUNT, BATCH_SIZE = 8, 400, 64


class DenseLayer(Network):
    """The trainable generator that MCD needs on top of frozen embeddings."""

    def build_encoder(self, shape: InputShape) -> nn.Module:
        return nn.Sequential(
            nn.Flatten(), nn.Dropout(0.3), nn.Linear(shape.band_count, 128), nn.ReLU(), nn.Dropout(0.3)
        )


def iter_cuts(data: str, directory: Path, has_real_devices: bool) -> Iterator[tuple[list[Clip], ...]]:
    """Yield the source clips, the unlabeled target clips, and the target clips to score, with their labels."""
    clips = hearabouts.load_dataset(data).split("1").train
    main_device = find_main_device(clips)
    clips = [replace(clip, device="source") for clip in clips if has_real_devices or clip.device == main_device]
    for cut_index, third in enumerate(split_into_thirds(clips)):
        others, rng = [clip for clip in clips if clip not in third], np.random.default_rng(cut_index)
        source_clips, scored_clips = (third, others) if has_real_devices else (others, third)
        copies, recorder = {}, Recorder.create_random(rng)
        for index, clip in enumerate(scored_clips if has_real_devices else clips):
            copies[clip] = replace(clip, device="target")
            if not has_real_devices:
                samples = recorder.record_waveform(read_mono(clip.file, SAMPLE_RATE), SAMPLE_RATE, rng)
                path = write_audio(directory / f"{cut_index}-{index}.wav", samples, SAMPLE_RATE)
                copies[clip] = replace(copies[clip], file=path)
        yield (
            source_clips,
            [replace(clip, label=None) for clip in copies.values()],
            [copies[clip] for clip in scored_clips],
        )


def train_model(clips: Sequence[Clip], recipe_name: str, settings: list[str], job: Job) -> hearabouts.Model:
    """Train through the cache, so that `kd-mcd` finds its teacher there."""
    recipe = hearabouts.load_recipe(recipe_name, [*settings, "calibrate=false"])
    data = prepare_training_data(Dataset(Path("cut"), tuple(clips)), None, recipe, 0, job)
    return load_or_train_model(data, recipe, job).model


def fit_dense_classifier(method: Method, datasets: Sequence[Batch]) -> Classifier:
    """Train with a random batch of each of `datasets` in each step."""
    torch.manual_seed(0)
    # The embedding stands in for one frame of that many bands.
    frontend, class_count = FrontEnd(bands=datasets[0].inputs.shape[2]), datasets[0].labels.shape[1]
    classifier = Classifier(DenseLayer(), Scaling(log=False), frontend, 1, class_count, method.head_count)
    learner = Learner(classifier, None, replace(hearabouts.load_recipe().schedule, learning_rate=1e-3), 1)
    for step in range(EMBEDDING_STEP_COUNT):
        learner.update_learning_rate(step / EMBEDDING_STEP_COUNT)
        rows = [torch.randint(len(dataset.inputs), (BATCH_SIZE,)) for dataset in datasets]
        batches = [
            Batch(*(tensor[indices] for tensor in vars(dataset).values()))
            for dataset, indices in zip(datasets, rows, strict=True)
        ]
        method.update(batches, learner)
    return classifier.eval()


def predict_on_embeddings(model: hearabouts.Model, cut: Sequence[list[Clip]], job: Job) -> dict[str, list[str]]:
    """Return the labels that each method predicts for the scored clips, from the embeddings of `model`."""
    source_clips, target_clips, scored_clips = cut
    references = load_reference_embeddings(model)
    mean, deviation = references.mean((0, 1)), references.std((0, 1)) + 0.01
    embedder = WindowEmbedder(model.predictor.encoder, model.card.windowing, hearabouts.load_recipe().augmentation, 0)

    def build_inputs(embeddings: np.ndarray) -> torch.Tensor:
        return torch.tensor((embeddings - mean) / deviation).float()[:, None, :, None]

    def build_dataset(clips: Sequence[Clip]) -> Batch:
        features = load_features(clips, model.card.frontend, job)[0]
        examples = [Example(clip, 0, features[clip].seconds, features[clip]) for clip in clips] * WINDOWS_PER_CLIP
        labels = torch.tensor(encode_one_hot([example.clip.label for example in examples], model.classes))
        return Batch(build_inputs(embedder.embed_examples(examples, job)), labels, labels[:, :0], labels[:, :0])

    @torch.no_grad()
    def compute_logits(classifier: Classifier, inputs: torch.Tensor) -> torch.Tensor:
        return classifier.compute_logits(classifier.encode_inputs(inputs))

    source, target = build_dataset(source_clips), build_dataset(target_clips)
    classifiers = {"dense layer": fit_dense_classifier(Supervised(), [source])}
    classifiers["dense layer, mcd"] = teacher = fit_dense_classifier(Mcd(), [source, target])
    inputs, labels = torch.cat([source.inputs, target.inputs]), torch.cat([source.labels, target.labels])
    pooled = Batch(inputs, labels, labels[:, :0], compute_logits(teacher, inputs))
    classifiers["dense layer, kd-mcd"] = fit_dense_classifier(KdMcd(temperature=TEMPERATURE), [pooled])
    inputs = build_inputs(np.array([model.embed(clip.file) for clip in scored_clips]))
    return {
        f"pretrained, {title}": [model.classes[index] for index in compute_logits(classifier, inputs).argmax(1)]
        for title, classifier in classifiers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--real-devices", action="store_true")
    parser.add_argument("--effort", type=float, default=1.0)
    args, results = parser.parse_args(), defaultdict(list)
    for cut in iter_cuts(args.data, args.directory, args.real_devices):
        source_clips, target_clips, scored_clips = cut
        with Job() as job:
            models = {
                title: train_model(source_clips + target_clips, "default", [*settings, f"effort={args.effort}"], job)
                for title, settings in NETWORK_SETTINGS.items()
            }
            models["pretrained"] = train_model(source_clips, "pretrained", [], job)
            labels = {
                title: [model.predict(clip.file).label for clip in scored_clips] for title, model in models.items()
            }
            labels |= predict_on_embeddings(models["pretrained"], cut, job)
        for title, predicted_labels in labels.items():
            results[title].append(np.equal(predicted_labels, [clip.label for clip in scored_clips]))
    print_row("System", "Cut 1", "Cut 2", "Cut 3", "All")
    for title, cuts in results.items():
        print_row(title, *(f"{100 * is_correct.mean():.1f}" for is_correct in (*cuts, np.concatenate(cuts))))


if __name__ == "__main__":
    main()
