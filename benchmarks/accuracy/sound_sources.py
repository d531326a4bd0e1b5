"""Derive the thresholds of the model `sounds`, or measure it on other data.

    python -m benchmarks.accuracy.sound_sources thresholds DATA...
    python -m benchmarks.accuracy.sound_sources measure DATA... [--device NAME...]

`SOURCES` maps the labels of `scenes`, `vehicles` and ESC-50 to the classes. A clip's label says nothing about a class
that it often contains too, so that pair is left out. All of DATA is pooled.

A class with examples gets the threshold with the best F1 on windows, and at least 0.05. Any other class gets the score
that 1 % of the windows exceed, and at least the default.
"""

import argparse

import numpy as np
from scipy.special import expit, logit
from sklearn.metrics import f1_score, precision_recall_curve, roc_auc_score

import hearabouts
from benchmarks.common.measurement import print_row
from hearabouts.data.features import load_features
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.inference.sounds import DEFAULT_THRESHOLD, read_sound_classes

# For each class: the labels of its examples, and the labels that are left out.
SOURCES = {
    "rain": ("rain", "thunderstorm"),
    "wind": ("wind", "beach_waves sea_waves thunderstorm"),
    "water": ("beach_waves stream_river sea_waves pouring_water water_drops", "toilet_flush"),
    "thunder": ("thunderstorm", "rain"),
    "fire": ("fire_crackling", ""),
    "birds": ("forest_birds chirping_birds crow rooster hen", "night_outdoors"),
    "insects": ("night_outdoors crickets insects", "forest_birds"),
    "frogs": ("frog", "night_outdoors"),
    "dog": ("dog_bark", ""),
    "livestock": ("cow sheep pig", ""),
    "speech": ("cafe_restaurant", "street_traffic transport_interior laughing baby_cry"),
    "music": ("", "cafe_restaurant"),
    "traffic": ("street_traffic bus car_horn", "tram transport_interior engine siren"),
    "rail": ("tram train", "transport_interior"),
    "aircraft": ("airplane helicopter", "transport_interior"),
    "siren": ("siren", "street_traffic"),
    "machinery": ("chainsaw engine vacuum_cleaner", "washing_machine transport_interior bus helicopter airplane"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["thresholds", "measure"])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--device", nargs="+")
    args, model = parser.parse_args(), hearabouts.load("sounds")
    clips = [clip for data in args.data for clip in hearabouts.load_dataset(data).clips]
    predictor = model.predictor

    def predict_rows(features: Features, job: Job) -> list[np.ndarray]:
        if args.action == "measure":
            outputs = [predictor.predict_features(features, job)]
        else:
            outputs = [
                span.output for span in predictor.predict_windows(features.iter_blocks(), hop=model.card.windowing.hop)
            ]
        return [output.probabilities for output in outputs if output]

    with Job() as job:
        features, _ = load_features(
            [clip for clip in clips if not args.device or clip.device in args.device], model.card.frontend, job
        )
        rows_by_clip = list(job.map_in_order(predict_rows, list(features.values()), "Predicting"))
    labels = np.repeat([clip.label for clip in features], list(map(len, rows_by_clip)))
    probabilities, results = np.array([row for rows in rows_by_clip for row in rows]), []
    for (name, sound_class), column in zip(read_sound_classes().items(), probabilities.T, strict=True):
        positive_labels, excluded_labels = map(str.split, SOURCES[name])
        is_used = ~np.isin(labels, excluded_labels)
        is_positive, values = np.isin(labels[is_used], positive_labels), column[is_used]
        if args.action == "thresholds":
            scores = expit(logit(values) + logit(sound_class.threshold))  # YAMNet's own
            threshold = max(np.quantile(scores, 0.99), DEFAULT_THRESHOLD)
            if is_positive.any():
                precision, recall, thresholds = precision_recall_curve(is_positive, scores)
                threshold = thresholds[(precision * recall / (precision + recall + 1e-9))[:-1].argmax()]
                threshold = max(threshold, 0.05)
            print_row(name, f"{threshold:.2g}", is_positive.sum())
        elif is_positive.any():
            results.append((roc_auc_score(is_positive, values), f1_score(is_positive, values >= 0.5)))
            print_row(name, is_positive.sum(), *(f"{value:.3f}" for value in results[-1]))
    if results:
        print_row("Mean AUROC and F1", len(labels), *(f"{value:.3f}" for value in np.mean(results, axis=0)))


if __name__ == "__main__":
    main()
