"""Measure the accuracy of `default` without each of its components.

    python -m benchmarks.accuracy.ablation VALIDATION_SET --out DIRECTORY [--epochs N] [--seeds N]

VALIDATION_SET is the output of `benchmarks.datasets.validation_devices`.
"""

from benchmarks.common.comparison import build_parser, run_comparison

ABLATED_RECIPES = {
    "without simulated devices": "default simulation.probability=0",
    "without texture statistics": "default texture_width=0 widths=24,32,40,48 temporal_width=64",
    "without stretching and shifting": "default time_stretch=0 band_shift=0",
    "without masks": "default masks=0",
    "without label smoothing": "default label_smoothing=0",
    "without calibration": "default calibrate=false",
}


def main() -> None:
    args = build_parser(__doc__).parse_args()
    run_comparison(args, {"default": "default", **ABLATED_RECIPES}, "default")
    print((args.out / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
