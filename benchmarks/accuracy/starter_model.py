"""Measure the starter model on recordings from outside its training collection.

    python -m benchmarks.accuracy.starter_model ESC10

Two classes of ESC-10 are scenes of the model. The other eight share one row.
"""

import sys
from collections import Counter

import numpy as np

import hearabouts
from benchmarks.common.measurement import print_row

SHARED_LABELS = ("rain", "sea_waves")


def main(data: str) -> None:
    model, clips = hearabouts.load("starter"), hearabouts.load_dataset(data).clips
    predictions_by_label = {label: [] for label in (*SHARED_LABELS, "others")}
    for clip, prediction in zip(clips, model.predict_files(clip.file for clip in clips), strict=True):
        predictions_by_label[clip.label if clip.label in SHARED_LABELS else "others"].append(prediction)
    for label, predictions in predictions_by_label.items():
        confident_fraction = np.mean(
            [bool(prediction.labels) and prediction.confidence >= 0.8 for prediction in predictions]
        )
        top_labels = Counter(prediction.label for prediction in predictions).most_common(3)
        print_row(label, len(predictions), top_labels, f"{confident_fraction:.0%} at 0.8 or more")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
