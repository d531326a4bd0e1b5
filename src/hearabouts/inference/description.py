"""A model's card as text, for `hearabouts info` and for notebooks."""

from collections.abc import Iterator, Mapping
from typing import Any

from hearabouts.data.dataset import UNKNOWN_DEVICE
from hearabouts.inference.card import Card
from hearabouts.inference.complexity import count_clip_macs, describe_dcase_limits
from hearabouts.text import format_count


def describe_card(card: Card) -> dict[str, str]:
    """Return the summary of `card` that `hearabouts info` and notebooks display, as text by field name."""
    validation, calibration = card.validation, card.calibration
    window_seconds = card.windowing.frames / card.frontend.frame_rate
    fields = {
        "recipe": card.recipe,
        "classes": ", ".join(card.classes),
        "devices": ", ".join(card.devices),
        "size": f"{card.parameters:,} parameters in {card.parameter_bytes:,} bytes",
        "MACs": f"{count_clip_macs(card):,} for a clip of 1 s; {card.macs_per_second:,} per second of a long recording",
        "DCASE": describe_dcase_limits(card),
        "input": f"{window_seconds:.1f} s windows of {card.frontend.bands} mel bands "
        f"at {card.frontend.sample_rate:,} Hz",
        "training": f"{format_count(card.training_clips, 'clip')}, "
        f"{format_count(card.epochs, 'epoch')}, seed {card.seed}",
        "validation": f"{validation.accuracy:.1%} on {format_count(validation.clips, 'clip')}"
        if validation
        else "none held out",
        "confidence": f"calibrated on {format_count(calibration.clips, 'clip')}" if calibration else "not calibrated",
        "unknown": f"below an in-distribution score of {card.detector.threshold:g}"
        if card.detector
        else "not detected; every sound gets one of the classes",
        "format": f"{card.format_version}, written by hearabouts {card.hearabouts_version}",
    }
    if card.is_multi_label:
        fields["unknown"] = "where no class applies" + (f", or {fields['unknown']}" if card.detector else "")
        fields["classes"] += " (several may apply at once)"
    if not card.training_clips:
        del fields["devices"], fields["training"], fields["validation"]
    if card.specialists:
        fields["specialists"] = ", ".join(card.specialists)
    if card.initialized_from:
        fields["continues"] = card.initialized_from
    if card.encoder_credit:
        fields["encoder"] = card.encoder_credit
    if adaptation := card.adapted:
        # A card from 0.1.0 also lists the original devices, and calls an unnamed one `unknown`.
        device = "an unnamed device" if adaptation.device == UNKNOWN_DEVICE else adaptation.device
        fields["devices"] = f"{device} only; accuracy on others, the original ones included, may have been lost"
        fields["adapted"] = (
            f"{adaptation.how} on {format_count(adaptation.clips, 'clip')} of {device}, "
            f"{adaptation.labelled_clips:,} labelled"
        )
    return fields


def describe_deployment(info: Mapping[str, Any]) -> dict[str, str]:
    """Return the fields that follow `describe_card`'s, from the result of `Model.info`."""
    footprint, export = info["footprint"], info.get("export")
    frontend_count, network_count = footprint["frontend_operations"], footprint["network_operations"]
    precision = "int8" if export and export["precision"] == "int8" else "float32"
    return ({"export": f"{export['target']}, {export['precision']}"} if export else {}) | {
        "operations": f"{frontend_count + network_count:,} for a window: "
        f"{frontend_count:,} in the front end and {network_count:,} in the network",
        "memory": f"{footprint['ram_bytes']:,} bytes of RAM and {footprint['constant_bytes']:,} of constants, "
        f"with the front end, in {precision}",
        "digest": info["digest"],
    }


def describe_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return each section of a card's `settings` as `KEY=VALUE` words."""

    def iter_words(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
        for key, value in values.items():
            if isinstance(value, Mapping):
                yield from iter_words(value, f"{prefix}{key}.")
            else:
                text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
                yield f"{prefix}{key}={text.lower() if isinstance(value, bool) else text}"

    return {name: " ".join(iter_words(values)) for name, values in settings.items() if isinstance(values, Mapping)}
