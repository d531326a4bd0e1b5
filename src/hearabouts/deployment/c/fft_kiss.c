/* The FFT, from KISS FFT (https://github.com/mborgerding/kissfft) built for float. Its tables are in static memory. */
#include <kiss_fftr.h>
#include <stdlib.h>

#include "hearabouts.h"

void hearabouts_compute_power_spectrum(float frame[HEARABOUTS_FFT_SIZE], float power[HEARABOUTS_BIN_COUNT]) {
    static uint64_t memory[HEARABOUTS_FFT_SIZE * 5 / 4 + 48]; /* 2.5 floats for each point, and two headers */
    static kiss_fft_cpx bins[HEARABOUTS_BIN_COUNT];
    static kiss_fftr_cfg config;
    size_t memory_size = sizeof memory;
    if (!config && !(config = kiss_fftr_alloc(HEARABOUTS_FFT_SIZE, 0, memory, &memory_size))) abort();
    kiss_fftr(config, frame, bins);
    for (int bin = 0; bin < HEARABOUTS_BIN_COUNT; bin++) power[bin] = bins[bin].r * bins[bin].r + bins[bin].i * bins[bin].i;
}
