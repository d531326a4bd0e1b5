"""The files around a generated network: the streaming C, its tables, a Makefile and test vectors."""

import json
from collections.abc import Iterable
from importlib.resources import files

import jinja2
import numpy as np

from hearabouts.data.synthetic import SCENES, generate_ambience
from hearabouts.errors import ModelError
from hearabouts.frontend.filters import build_analysis_window, build_mel_filters
from hearabouts.frontend.mel import MAX_SILENT_PEAK_TO_PEAK, RESAMPLER_RIPPLE, iter_mel_energies
from hearabouts.frontend.windows import compute_nonsilent_mask
from hearabouts.inference.card import Card
from hearabouts.inference.detector import DURATION_RATIO
from hearabouts.inference.live_smoothing import DEFAULT_DELAY_SECONDS, compute_smoother_config, smooth_windows
from hearabouts.inference.model import Model
from hearabouts.inference.predictor import Span
from hearabouts.inference.problem_types import LABEL_THRESHOLD
from hearabouts.text import escape_unprintable
from hearabouts.types import FloatArray

_TEMPLATE_SUFFIX = ".jinja"
_MAX_PARAMETER_COUNT = 1_000_000  # The generator writes up to three lines of C for each, so more would take minutes.
_VALUES_PER_LINE = 6
_DC_OFFSET = 1 / 128
_SMOOTHER_RUN_COUNT, _SMOOTHER_RUN_LENGTH = 12, 12  # runs of windows with one dominant class
_SILENCE_INDEX, _UNKNOWN_INDEX = -1, -2  # as in hearabouts.h


def require_supported_model(card: Card) -> None:
    """Raise `ModelError` if the model of `card` cannot be exported as C."""
    if card.parameters > _MAX_PARAMETER_COUNT:
        raise ModelError(
            f"the model has {card.parameters:,} parameters, and the target embedded takes at most "
            f"{_MAX_PARAMETER_COUNT:,}; export it as .tflite or .onnx, or train with --recipe embedded"
        )
    fft_size = card.frontend.fft_size
    if fft_size % 2 or 30**15 % fft_size:  # KISS FFT needs an even size, and allocates for a prime factor above 5.
        raise ModelError(
            f"the C front end cannot use frontend.fft_size={fft_size}; train with a power of two, such as 512"
        )


def render_c_project(exported_model: Model) -> dict[str, bytes]:
    """Return every file but the network's, by its relative path."""
    card, predictor = exported_model.card, exported_model.predictor
    filters = build_mel_filters(card.frontend).T
    values = {
        "card": card,
        "digest": exported_model.digest,
        "settings": json.dumps(card.settings, indent=1)
        .replace("*/", "*\\/")
        .replace("/*", "/\\u002a")
        .replace("??", "?\\u003f"),
        "predictor": predictor,
        "duration_ratio": DURATION_RATIO,
        "label_threshold": LABEL_THRESHOLD,
        "delay": DEFAULT_DELAY_SECONDS,
        "smoother": compute_smoother_config(predictor, DEFAULT_DELAY_SECONDS),
        "max_silent_peak_to_peak": MAX_SILENT_PEAK_TO_PEAK,
        "silent_ripple": RESAMPLER_RIPPLE,
        "analysis_window": build_analysis_window(card.frontend, card.frontend.window_size),
        "first_bins": (filters > 0).argmax(1),
        "bin_counts": (filters > 0).sum(1),
        "filter_weights": filters[filters > 0],
    }
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"c_float": _format_float, "c_array": _format_array, "c_string": _format_string}
    project = {}
    for resource in sorted((files(__package__ or "") / "c").iterdir(), key=lambda resource: resource.name):
        text = resource.read_text("utf-8")
        text = environment.from_string(text).render(values) if resource.name.endswith(_TEMPLATE_SUFFIX) else text
        project[resource.name.removesuffix(_TEMPLATE_SUFFIX)] = text.encode()
    vectors = _compute_stream_vectors(exported_model) | _compute_smoother_vectors(exported_model)
    return project | {f"vectors/{name}.f32": np.asarray(array, "<f4").tobytes() for name, array in vectors.items()}


def _format_float(value: float) -> str:
    return f"{value:.8e}f"


def _format_array(values: Iterable[float]) -> str:
    texts = [str(value) if isinstance(value, int) else _format_float(value) for value in np.asarray(values).tolist()]
    lines = (", ".join(texts[start : start + _VALUES_PER_LINE]) for start in range(0, len(texts), _VALUES_PER_LINE))
    return "{\n    " + ",\n    ".join(lines) + "\n}"


def _format_string(text: str) -> str:
    """Return a literal of the UTF-8 bytes. Octal escapes cannot end the literal, or form a trigraph."""
    content = escape_unprintable(text).encode()
    characters = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in content)
    return f'"{"".join(characters)}"'


def _compute_stream_vectors(exported_model: Model) -> dict[str, FloatArray]:
    """Return synthetic sound with a DC offset and a silence, and each window's energies and network outputs.

    It is synthetic so that an export holds none of the user's recordings. A window of silence has rows of zeros.
    """
    card, predictor, rng = exported_model.card, exported_model.predictor, np.random.default_rng(0)
    sample_rate, window_seconds = card.frontend.sample_rate, card.windowing.frames / card.frontend.frame_rate
    scenes = (generate_ambience(name, window_seconds + 0.8, sample_rate, rng) for name in list(SCENES)[:2])
    # Silence comes first, where C knows only a part of the second that gives the offset.
    silence = np.zeros(round((window_seconds + 1.2) * sample_rate))
    samples = np.concatenate([silence, *scenes]).astype(np.float32)
    energies = np.concatenate(list(iter_mel_energies([samples], card.frontend)))
    sample_count = len(samples) - card.frontend.window_size // 2
    energies = energies[: sample_count // card.frontend.hop_size + 1]  # The later frames need padding.
    windows, rows = [], []
    for start in range(0, len(energies) - card.windowing.frames + 1, predictor.sliding_hop):
        window = predictor.prepare_window(frames := energies[start : start + card.windowing.frames])
        windows.append(0 * frames if window is None else window)
        probabilities, *_, outlier_scores = predictor.compute_outputs(windows[-1][None])
        row = [*probabilities[0], outlier_scores.item(), compute_nonsilent_mask(frames).mean()]
        rows.append(np.array(row) * (window is not None))
    return {"samples": samples + _DC_OFFSET, "energies": np.array(windows), "network": np.array(rows)}


def _compute_smoother_vectors(exported_model: Model) -> dict[str, FloatArray]:
    """Return rows of network outputs, and for each the smoothed probabilities, in-distribution score and label."""
    card, predictor, rng = exported_model.card, exported_model.predictor, np.random.default_rng(0)
    class_count, quantiles = len(card.classes), predictor.outlier_quantiles
    scores = np.zeros(1) if quantiles is None else np.append(quantiles[0, ::10], [quantiles.max() + 1] * 3)
    inputs: list[FloatArray] = []
    spans = []
    for _ in range(_SMOOTHER_RUN_COUNT):
        weights, score = 2 / class_count + 3 * (np.arange(class_count) == rng.integers(class_count)), rng.choice(scores)
        for probabilities in rng.dirichlet(weights, _SMOOTHER_RUN_LENGTH):
            frame_count = card.windowing.frames // rng.choice([1, 1, 1, 2, 7])
            outlier_score, sound_fraction = score + rng.normal(0, 0.2), frame_count / card.windowing.frames
            inputs.append(np.array([*probabilities, outlier_score, sound_fraction]))
            output = predictor.build_output(np.array([*probabilities, *probabilities, outlier_score]), int(frame_count))
            spans.append(Span(0, 0, output))
    inputs[len(inputs) // 2], spans[len(spans) // 2] = 0 * inputs[0], Span(0, 0, None)
    expected: list[list[float]] = []
    for span in smooth_windows(predictor, spans, DEFAULT_DELAY_SECONDS, closed_set=False):
        if not (smoothed := span.output):
            expected.append([*[0] * class_count, 0, _SILENCE_INDEX])
            continue
        label_index = _UNKNOWN_INDEX if predictor.is_unknown(smoothed) else int(smoothed.probabilities.argmax())
        p_value = 1 if smoothed.in_distribution_score is None else smoothed.in_distribution_score
        expected.append([*smoothed.probabilities, p_value, label_index])
    return {"smoother_input": np.array(inputs), "smoother_output": np.array(expected)}
