"""Generate the recordings of broken recorders. The tests use them too."""

import numpy as np

KINDS = ("dither", "shaped_dither", "input_noise", "hum", "buzz", "tone", "timecode")
SAMPLE_RATES = (8_000, 16_000, 22_050, 32_000, 44_100, 48_000, 96_000)


def generate_fault(kind: str, seconds: float, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random fault of `kind` as 16-bit samples with triangular dither, in floats with full scale 1."""
    times = np.arange(round(seconds * sample_rate)) / sample_rate
    if kind in ("hum", "buzz"):
        # The mains frequency drifts by a few hundredths of a hertz.
        phase = 2 * np.pi * (rng.choice([50, 60]) + rng.normal(0, 0.05)) * times + 0.2 * np.sin(0.7 * times)
        harmonics = np.arange(1, (6 if kind == "hum" else 60) + 1)
        amplitudes = rng.uniform(0.1, 1, len(harmonics)) / harmonics ** rng.uniform(0, 2)
        signal = sum(
            amplitude * np.sin(harmonic * phase + rng.uniform(0, 7))
            for harmonic, amplitude in zip(harmonics, amplitudes, strict=True)
        )
    elif kind == "tone":
        signal = np.sin(2 * np.pi * np.exp(rng.uniform(np.log(100), np.log(0.4 * sample_rate))) * times)
    elif kind == "timecode":
        # Biphase mark code: the level changes at the start of every bit, and in the middle of a 1.
        half_bit_indices = (times * 2 * 80 * rng.choice([24, 25, 29.97, 30])).astype(int)
        changes = np.stack([np.ones(half_bit_indices[-1] + 1), rng.random(half_bit_indices[-1] + 1) < 0.35], 1)
        signal = (changes.ravel().cumsum() % 2 * 2 - 1)[half_bit_indices]
    else:
        signal = np.zeros(len(times))
    signal = signal / (signal.std() or 1) * 10 ** (rng.uniform(-70, -15) / 20)
    if kind not in ("dither", "shaped_dither"):
        noise_level = 10 ** (rng.uniform(-90, -65) / 20)
        signal += rng.normal(0, min(noise_level, signal.std() / 30 or 1), len(times))
    dither = rng.triangular(-1, 0, 1, len(times) + 2)
    dither = 2 * np.diff(dither, 2) if kind == "shaped_dither" else dither[2:]
    return (np.round(signal * 2**15 + dither) / 2**15).astype(np.float32)
