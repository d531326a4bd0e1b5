"""Read the CSV output of `predict` as a manifest, after a person has corrected it."""

from collections.abc import Sequence
from pathlib import Path

from hearabouts.data.listing import parse_label
from hearabouts.data.tables import Row
from hearabouts.text import LABEL_SEPARATOR, make_name_key


def is_prediction_table(rows: Sequence[Row]) -> bool:
    return "confidence" in rows[0].schema.other_indices


def find_working_directory(rows: Sequence[Row], directory: Path) -> Path:
    """Return the directory that `predict` ran in, which its file names are relative to. The table is in `directory`."""
    candidates = (directory, Path(), *directory.absolute().parents)
    return next((path for row in rows[:100] for path in candidates if (path / row["file"]).is_file()), directory)


def merge_corrected_labels(row: Row) -> str:
    """Return the labels of a multi-label model's `row`, whichever of its cells `label` and `labels` was corrected."""
    cells = {name: row.values[index] for name, index in row.schema.other_indices.items()}
    probabilities = {
        make_name_key(name.removeprefix("p_")): row.parse_number(text, name)
        for name, text in cells.items()
        if name.startswith("p_") and text
    }
    predicted_key, label = max(probabilities, key=probabilities.__getitem__, default=""), parse_label(row["label"])
    is_classified = cells.get("status", "classified") == "classified"
    if (make_name_key(label) == predicted_key and is_classified) or not (label or is_classified):
        return cells["labels"]
    labels = [name for name in cells["labels"].split(LABEL_SEPARATOR) if make_name_key(name) != predicted_key]
    return LABEL_SEPARATOR.join([label, *labels]) if label else ""
