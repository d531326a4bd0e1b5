"""What every export says about itself, so that `load` can run it like the model that it came from."""

import json
from copy import replace
from typing import Literal

import msgspec
from msgspec import Struct

from hearabouts.inference.card import Card
from hearabouts.inference.footprint import Footprint
from hearabouts.inference.model import Model

type Target = Literal["onnx", "embedded", "litert"]
type Precision = Literal["float32", "int8 weights", "int8"]

METADATA_KEY = "hearabouts"
_MAX_RECOGNITION_BYTES = 48_000  # about 3,000 clips; an export may have to fit in a microcontroller's flash


class ExportMetadata(Struct, frozen=True):
    target: Target
    precision: Precision
    model_digest: str
    card: Card
    outlier_quantiles: list[list[float]]
    """`Detector.quantiles`, or empty if the export has no detector."""
    footprint: Footprint


def build_export_metadata(
    model: Model, target: Target, precision: Precision, closed_set: bool, footprint: Footprint
) -> dict[str, str]:
    """Return the entries for an export's file: `METADATA_KEY` for hearabouts, and the others for any program."""
    card, quantiles = replace(model.card, specialists=(), learning_curve=()), model.predictor.outlier_quantiles
    if closed_set:
        card, quantiles = replace(card, detector=None), None
    if len(card.training_fingerprints) + 16 * len(card.training_checksums) > _MAX_RECOGNITION_BYTES:
        card = replace(card, training_fingerprints=b"", training_checksums=())
    rows = [] if quantiles is None else quantiles.tolist()
    entries = {
        "classes": json.dumps(model.classes, ensure_ascii=False),
        "sample_rate": str(card.frontend.sample_rate),
        "model_digest": model.digest,
        "settings": json.dumps(card.settings),
        METADATA_KEY: msgspec.json.encode(
            ExportMetadata(target, precision, model.digest, card, rows, footprint)
        ).decode(),
    }
    if card.detector and target != "onnx":  # `compute_p_value` is below the threshold from this score on.
        higher_count = max(round(card.detector.threshold * len(rows[0])), 1)
        entries["unknown_outlier_score"] = str(sorted(rows[0])[-higher_count])
    if license_text := model.artifacts.license_text:
        entries["license"] = license_text.decode(errors="replace")
    return entries
