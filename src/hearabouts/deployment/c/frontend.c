/* The streaming front end: samples to frames of mel energies, and frames to the network's windows. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "hearabouts.h"

/* Frame t is centered on sample t * HEARABOUTS_HOP_SIZE, so the first one starts with this much padding. */
#define PADDING_SIZE (1 + (HEARABOUTS_FRAME_SIZE + 1) / 2)
#define BUFFER_SIZE (1 + HEARABOUTS_FRAME_SIZE)
#define MAX_AMPLITUDE 1e12f

/* The DC offset is the mean of the first second. */
static float get_dc_offset(const hearabouts_stream *stream) { return stream->offset_sum / (float)stream->offset_count; }

static void update_dc_offset(hearabouts_stream *stream, const float *samples, size_t sample_count) {
    const size_t missing_count = HEARABOUTS_SAMPLE_RATE - stream->offset_count;
    const size_t count = sample_count < missing_count ? sample_count : missing_count;
    float sum = 0;
    for (size_t index = 0; index < count; index++) sum += samples[index];
    stream->offset_sum += sum;
    stream->offset_count += (uint32_t)count;
}

static void pad_first_frame(float samples[BUFFER_SIZE], float dc_offset) {
    for (int index = 0; index < PADDING_SIZE; index++) {
        const int mirrored_index = 2 * PADDING_SIZE - index;
        const bool is_mirrored = HEARABOUTS_PADS_BY_REFLECTION && mirrored_index < BUFFER_SIZE;
        samples[index] = is_mirrored ? samples[mirrored_index] : dc_offset;
    }
}

static bool is_constant(const float samples[HEARABOUTS_FRAME_SIZE], float dc_offset) {
    const float tolerance = HEARABOUTS_MAX_SILENT_PEAK_TO_PEAK + HEARABOUTS_SILENT_RIPPLE * fabsf(samples[0] - dc_offset);
    float lowest = samples[0], highest = samples[0];
    for (int index = 1; index < HEARABOUTS_FRAME_SIZE && highest - lowest <= tolerance; index++) {
        lowest = samples[index] < lowest ? samples[index] : lowest;
        highest = samples[index] > highest ? samples[index] : highest;
    }
    return highest - lowest <= tolerance;
}

/* Digital silence gives energies of exactly zero. */
static void compute_energies(const float samples[BUFFER_SIZE], float dc_offset, float energies[HEARABOUTS_BAND_COUNT]) {
    static float frame[HEARABOUTS_FFT_SIZE], spectrum[HEARABOUTS_BIN_COUNT];
    if (is_constant(samples + 1, dc_offset)) {
        memset(energies, 0, HEARABOUTS_BAND_COUNT * sizeof *energies);
        return;
    }
    for (int index = 0; index < HEARABOUTS_FRAME_SIZE; index++) {
        float value = samples[index + 1] - dc_offset;
        if (HEARABOUTS_PRE_EMPHASIS > 0) value -= HEARABOUTS_PRE_EMPHASIS * (samples[index] - dc_offset);
        frame[index] = value * hearabouts_analysis_window[index];
    }
    for (int index = HEARABOUTS_FRAME_SIZE; index < HEARABOUTS_FFT_SIZE; index++) frame[index] = 0;
    hearabouts_compute_power_spectrum(frame, spectrum);
    for (int bin = 0; HEARABOUTS_USES_MAGNITUDE && bin < HEARABOUTS_BIN_COUNT; bin++) spectrum[bin] = sqrtf(spectrum[bin]);

    const float *weight = hearabouts_filter_weights;
    for (int band = 0; band < HEARABOUTS_BAND_COUNT; band++) {
        const float *bins = spectrum + hearabouts_filter_first_bins[band];
        float sum = 0;
        for (int index = 0; index < hearabouts_filter_bin_counts[band]; index++) sum += *weight++ * bins[index];
        energies[band] = sum;
    }
}

static bool has_sound(const float energies[HEARABOUTS_BAND_COUNT]) {
    for (int band = 0; band < HEARABOUTS_BAND_COUNT; band++)
        if (energies[band] > 0) return true;
    return false;
}

/* Copy the ring to the network's input, with the frames of sound repeated in place of the silent ones. Return their
   number, or 0 if they are too few. */
static int prepare_window(hearabouts_stream *stream) {
    float (*window)[HEARABOUTS_BAND_COUNT] = stream->energies[0];
    const int first_index = (int)(stream->frame_count % HEARABOUTS_WINDOW_FRAME_COUNT);
    int kept_count = 0, sound_count = 0;
    for (int index = 0; index < HEARABOUTS_WINDOW_FRAME_COUNT; index++) {
        const float *frame = stream->frames[(first_index + index) % HEARABOUTS_WINDOW_FRAME_COUNT];
        const bool is_sound = has_sound(frame);
        sound_count += is_sound;
        if (is_sound || HEARABOUTS_KEEPS_SILENCE) memcpy(window[kept_count++], frame, sizeof *window);
    }
    if (sound_count < HEARABOUTS_MIN_SOUND_FRAME_COUNT) return 0;
    for (int index = kept_count; index < HEARABOUTS_WINDOW_FRAME_COUNT; index++)
        memcpy(window[index], window[index - kept_count], sizeof *window);
    return sound_count;
}

/* Turn the full buffer into a frame, and return whether that completes a window. */
static bool add_frame(hearabouts_stream *stream) {
    const float dc_offset = get_dc_offset(stream);
    if (!stream->frame_count) {
        pad_first_frame(stream->samples, dc_offset);
        memcpy(stream->first_samples, stream->samples, sizeof stream->samples);
    }
    compute_energies(stream->samples, dc_offset, stream->frames[stream->frame_count++ % HEARABOUTS_WINDOW_FRAME_COUNT]);
    memmove(stream->samples, stream->samples + HEARABOUTS_HOP_SIZE, (BUFFER_SIZE - HEARABOUTS_HOP_SIZE) * sizeof(float));
    stream->sample_count -= HEARABOUTS_HOP_SIZE;
    if (stream->frame_count == HEARABOUTS_WINDOW_FRAME_COUNT) { /* The step after the padding needs the final offset. */
        pad_first_frame(stream->first_samples, dc_offset);
        compute_energies(stream->first_samples, dc_offset, stream->frames[0]);
    }
    return stream->frame_count >= HEARABOUTS_WINDOW_FRAME_COUNT &&
           (stream->frame_count - HEARABOUTS_WINDOW_FRAME_COUNT) % HEARABOUTS_WINDOW_HOP == 0;
}

void hearabouts_score_window(const float energies[1][HEARABOUTS_WINDOW_FRAME_COUNT][HEARABOUTS_BAND_COUNT],
                             hearabouts_scores *scores) {
#if HEARABOUTS_HAS_DETECTOR
    hearabouts_run_network(energies, &scores->probabilities, &scores->outlier_score);
#else
    hearabouts_run_network(energies, &scores->probabilities);
    scores->outlier_score = 0;
#endif
    scores->sound_fraction = 1;
}

void hearabouts_push_samples(hearabouts_stream *stream, const float *samples, size_t sample_count,
                             hearabouts_callback *callback, void *context) {
    if (!stream->sample_count) stream->sample_count = PADDING_SIZE;
    while (sample_count) {
        const size_t missing_count = BUFFER_SIZE - stream->sample_count;
        const size_t count = sample_count < missing_count ? sample_count : missing_count;
        float *new_samples = stream->samples + stream->sample_count;
        for (size_t index = 0; index < count; index++) /* NaN would stay in the offset and the smoother forever. */
            new_samples[index] = fabsf(samples[index]) < MAX_AMPLITUDE ? samples[index] : 0;
        update_dc_offset(stream, new_samples, count);
        samples += count;
        sample_count -= count;
        stream->sample_count += count;
        if (count < missing_count || !add_frame(stream)) continue;

        const hearabouts_stream *results = stream;
        const int sound_count = prepare_window(stream);
        memset(&stream->scores, 0, sizeof stream->scores);
        if (sound_count) hearabouts_score_window(results->energies, &stream->scores);
        stream->scores.sound_fraction = (float)sound_count / HEARABOUTS_WINDOW_FRAME_COUNT;
        callback(hearabouts_smooth_scores(&stream->smoother, &stream->scores), results, context);
    }
}
