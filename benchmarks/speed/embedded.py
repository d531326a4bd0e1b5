"""Time an embedded export against ONNX exports in onnxruntime, and measure it for a Cortex-M4.

    python -m benchmarks.speed.embedded MODEL DATA FOLD KISSFFT_SOURCE_DIRECTORY

It needs Debian's libkissfft-dev, gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, and the directory that
`apt-get source kissfft` unpacks.
"""

import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import hearabouts
from benchmarks.common.audio import concatenate_clips
from benchmarks.common.measurement import print_row
from benchmarks.peers.dense_spectrum import append_dense_power_spectra
from hearabouts.inference.runtime import start_session

TIMING_SOURCE = Path(__file__).with_name("embedded_timing.c").absolute()
ROUND_COUNT, REPEAT_COUNT = 5, 100
CORTEX_FLAGS = "-mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard -O2 -ffunction-sections -fdata-sections"
FIRMWARE_SOURCE = """
#include "hearabouts.h"
static hearabouts_stream stream;
static float block[160];
static volatile int label;
static void store_label(const hearabouts_prediction *result, const hearabouts_stream *source, void *context) {
    label = result->label;
}
int main(void) { for (;;) hearabouts_push_samples(&stream, block, 160, store_label, 0); }
"""
STARTUP_SOURCE = """
void _start(void);
unsigned long clock(void) { return *(volatile unsigned *)0x40028018; } /* the board's counter of 25 MHz */
static void enable_fpu_and_start(void) { *(volatile unsigned *)0xE000ED88 |= 0xF << 20; __asm("dsb; isb"); _start(); }
__attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20400000, enable_fpu_and_start};
"""
INSTRUCTIONS_PER_CLOCK_SECOND = 40 * 100  # -icount makes an instruction take 1 ns, and newlib's CLOCKS_PER_SEC is 100.
EMULATOR = "qemu-system-arm -M mps2-an386 -icount shift=0 -display none -monitor none -serial none -semihosting -kernel"


def run_shell(command: str, directory: Path) -> str:
    return subprocess.run(command, shell=True, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def compare_speed(model: hearabouts.Model, samples: np.ndarray, directory: Path) -> None:
    """In a stream, the ONNX export must run again for each window, since it keeps no frames."""
    with patch("hearabouts.deployment.standalone_graph.append_power_spectra", append_dense_power_spectra):
        hearabouts.export(model, directory / "dense.onnx", closed_set=True)
    hearabouts.export(model, directory / "model.onnx", closed_set=True)
    sessions = [start_session((directory / name).read_bytes()) for name in ("dense.onnx", "model.onnx")]
    sample_rate = model.card.frontend.sample_rate
    run_shell(f"make library && cc -O2 -I. -o timing {TIMING_SOURCE} libhearabouts.a -lkissfft-float -lm", directory)
    hop_size = model.predictor.sliding_hop * model.card.frontend.hop_size

    def run_onnx(session: Any, seconds: int) -> None:
        for start in range(0, (seconds - 1) * sample_rate + 1, hop_size):
            session.run(None, {"samples": samples[start : start + sample_rate]})

    print_row("Input", "C, ms", "0.1.0's ONNX, ms", "Ratio", "Today's ONNX, ms", "Ratio")
    for title, seconds in (("A clip of 1 s", 1), ("Each second of a stream of 10 s", 10)):
        rounds = []
        for _ in range(ROUND_COUNT):
            rounds.append([float(run_shell(f"./timing samples.f32 {seconds} {REPEAT_COUNT}", directory))])
            for session in sessions:
                run_session = partial(run_onnx, session, seconds)
                rounds[-1].append(min(timeit.repeat(run_session, number=1, repeat=REPEAT_COUNT // seconds)))
        c_time, *onnx_times = 1000 * np.min(rounds, 0) / seconds
        print_row(title, f"{c_time:.3f}", *(f"{time:.3f} | {time / c_time:.1f}" for time in onnx_times))


def measure_cortex_m4(kissfft_directory: Path, directory: Path) -> None:
    compiler = f"arm-none-eabi-gcc {CORTEX_FLAGS}"
    kissfft_flags = f"-I{kissfft_directory} -DNDEBUG '-DKISS_FFT_MALLOC(size)=0' -DKISS_FFT_USE_ALLOCA"
    make_options = f'CC=arm-none-eabi-gcc AR=arm-none-eabi-ar CFLAGS="{CORTEX_FLAGS} -fstack-usage"'
    run_shell(f'make clean && make library {make_options} FFT_CFLAGS="{kissfft_flags}"', directory)
    run_shell(
        f"{compiler} {kissfft_flags} -c {kissfft_directory}/kiss_fft.c {kissfft_directory}/kiss_fftr.c", directory
    )
    libraries = "-I. -Wl,--gc-sections libhearabouts.a kiss_fft.o kiss_fftr.o -lm"
    (directory / "firmware.c").write_text(FIRMWARE_SOURCE)
    run_shell(f"{compiler} --specs=nano.specs --specs=nosys.specs -o firmware firmware.c {libraries} 2>&1", directory)
    text_size, data_size, bss_size = map(int, run_shell("arm-none-eabi-size firmware", directory).split()[6:9])
    # No function of ours is recursive, so the sum of their frames bounds their stack.
    stack_size = sum(int(line.split()[1]) for path in directory.glob("*.su") for line in path.read_text().splitlines())
    print_row("Flash, bytes", f"{text_size + data_size:,}")
    print_row("Static RAM, bytes", f"{data_size + bss_size:,}")
    print_row("Stack frames of the library, bytes", f"{stack_size:,}")

    (directory / "startup.c").write_text(STARTUP_SOURCE)
    link = f"{compiler} --specs=rdimon.specs -Wl,--section-start=.vectors=0,--undefined=vectors startup.c -o"
    run_shell(f"{link} timing {TIMING_SOURCE} {libraries} && {link} test_vectors test_vectors.c {libraries}", directory)
    print(run_shell(f"{EMULATOR} test_vectors", directory), end="")
    first, second = (float(run_shell(f"{EMULATOR} timing -append 'samples.f32 {n} 2'", directory)) for n in (1, 10))
    print_row("Instructions for a clip of 1 s", f"{first * INSTRUCTIONS_PER_CLOCK_SECOND:,.0f}")
    print_row("For each further second of a stream", f"{(second - first) / 9 * INSTRUCTIONS_PER_CLOCK_SECOND:,.0f}")


def main(model_path: str, data: str, fold: str, kissfft_directory: str, directory: Path) -> None:
    model = hearabouts.load(model_path)
    hearabouts.export(model, directory, target="embedded", calibration_data=data, fold=fold)
    samples = concatenate_clips(data, model.card.frontend.sample_rate)
    samples.tofile(directory / "samples.f32")
    compare_speed(model, samples, directory)
    measure_cortex_m4(Path(kissfft_directory).absolute(), directory)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(*sys.argv[1:], Path(temporary_directory))
