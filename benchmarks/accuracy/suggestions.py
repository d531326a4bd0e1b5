"""Label the segments that `suggest` picks, or as many random clips, and score the model that they train.

    python -m benchmarks.accuracy.suggestions DATA [--seeds 10] [--count 24] [--effort 1]

The labels come from DATA. Each model is `pretrained`, and is scored on the clips that neither selection has: on all of
them, and on those of other recordings than its own training clips.
"""

import argparse
import logging
from copy import replace

import numpy as np

import hearabouts
from benchmarks.common.measurement import print_row
from hearabouts.data.dataset import Dataset
from hearabouts.data.features import load_features
from hearabouts.execution.job import Job
from hearabouts.frontend.windows import iter_weighted_batches
from hearabouts.inference.runtime import EMBEDDING


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="sounds")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--effort", type=float, default=1.0)
    args, errors, embeddings = parser.parse_args(), [], {}
    logging.getLogger("hearabouts").setLevel(logging.ERROR)
    dataset, suggester = hearabouts.load_dataset(args.data), hearabouts.load(args.model)
    clips_by_file = {str(clip.file): clip for clip in dataset.clips}
    for seed in range(args.seeds):
        segments = hearabouts.select_segments_to_label(suggester, clips_by_file, args.count, seed=seed, progress=False)
        random_indices = np.random.default_rng(seed).choice(len(dataset.clips), args.count, replace=False)
        selections = (
            [clips_by_file[segment.file] for segment in segments],
            [dataset.clips[index] for index in random_indices],
        )
        test_clips, row = [clip for clip in dataset.clips if all(clip not in clips for clips in selections)], []
        for clips in selections:
            training_data = replace(dataset, clips=tuple(clips), folds={}, own_split=None)
            model = hearabouts.train(
                training_data, "pretrained", seed=seed, settings={"effort": args.effort}, progress=False
            )
            embeddings = embeddings or embed_clips(model, dataset)  # All the models have one encoder.
            head, groups = model.predictor.head, {clip.group for clip in clips}
            probabilities = (head.problem.activate_array(head.compute_logits(embeddings[clip])) for clip in test_clips)
            labels = [model.classes[values.mean(0).argmax()] for values in probabilities]
            is_wrong = np.array([label != clip.label for label, clip in zip(labels, test_clips, strict=True)])
            row += [is_wrong.mean(), is_wrong[[clip.group not in groups for clip in test_clips]].mean()]
        errors.append(row)
    print_row("Clips", "Errors with suggestions, %", "With random clips", "Ratio", "Seeds in which suggestions win")
    for title, (suggested, random) in zip(("All", "Other recordings"), np.reshape(errors, (-1, 2, 2)).T, strict=True):
        cells = f"{100 * suggested.mean():.1f}", f"{100 * random.mean():.1f}", f"{suggested.mean() / random.mean():.2f}"
        print_row(title, *cells, f"{np.sum(suggested < random)} of {args.seeds}")


def embed_clips(model: hearabouts.Model, dataset: Dataset) -> dict[object, np.ndarray]:
    windowing, embeddings = model.card.windowing, {}
    with Job() as job:
        for clip, features in load_features(dataset.clips, model.card.frontend, job)[0].items():
            batches = iter_weighted_batches(features.iter_blocks(), windowing.frames, windowing.hop, keep_silence=False)
            embeddings[clip] = np.concatenate(
                [model.predictor.encoder.encode_windows(batch)[EMBEDDING] for batch, _ in batches]
            )
    return embeddings


if __name__ == "__main__":
    main()
