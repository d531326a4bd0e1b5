/* From a stream of samples to scenes, in C99 with no heap. main.c is an example.

   Zero a hearabouts_stream to start it, and pass it samples with hearabouts_push_samples. Several streams may exist,
   but the network and the FFT have static buffers, so only one call may run at a time. */
#ifndef HEARABOUTS_H
#define HEARABOUTS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "model.h"

/* The labels that are not an index into hearabouts_class_names. */
enum { HEARABOUTS_SILENCE = -1, HEARABOUTS_UNKNOWN = -2 };

/* The results for one window. All are zero for digital silence. */
typedef struct {
    float probabilities[HEARABOUTS_CLASS_COUNT];
    float outlier_score;
    float sound_fraction; /* of the window's frames, which are not digital silence */
} hearabouts_scores;

typedef struct {
    int label; /* the index of the most probable class, HEARABOUTS_SILENCE or HEARABOUTS_UNKNOWN */
    float probabilities[HEARABOUTS_CLASS_COUNT];
    float in_distribution_score; /* from 0 to 1, and 1 without a detector */
} hearabouts_prediction;

typedef struct {
    hearabouts_scores average;
    uint32_t window_count;
    int label_index;
    float lead;
    hearabouts_prediction prediction;
} hearabouts_smoother;

typedef struct {
    /* The results for the latest window, for a callback to read. */
    uint64_t frame_count; /* The window ends at sample frame_count * HEARABOUTS_HOP_SIZE. */
    float energies[1][HEARABOUTS_WINDOW_FRAME_COUNT][HEARABOUTS_BAND_COUNT]; /* the network's input */
    hearabouts_scores scores;                                                /* its output, before smoothing */

    /* Private state. */
    float samples[1 + HEARABOUTS_FRAME_SIZE]; /* a frame, after the sample that pre-emphasis needs */
    float first_samples[1 + HEARABOUTS_FRAME_SIZE];
    size_t sample_count;
    float offset_sum;
    uint32_t offset_count;
    float frames[HEARABOUTS_WINDOW_FRAME_COUNT][HEARABOUTS_BAND_COUNT]; /* a ring */
    hearabouts_smoother smoother;
} hearabouts_stream;

typedef void hearabouts_callback(const hearabouts_prediction *prediction, const hearabouts_stream *stream,
                                 void *context);

/* Take any number of mono samples at HEARABOUTS_SAMPLE_RATE, with full scale 1. For each window that they complete,
   call `callback` with the smoothed prediction and with `context`. */
void hearabouts_push_samples(hearabouts_stream *stream, const float *samples, size_t sample_count,
                             hearabouts_callback *callback, void *context);

/* Return the class name, "(silence)" or "(unknown)". */
const char *hearabouts_get_label_name(int label);

/* The stages, for a program that needs only some of them. */
void hearabouts_score_window(const float energies[1][HEARABOUTS_WINDOW_FRAME_COUNT][HEARABOUTS_BAND_COUNT],
                             hearabouts_scores *scores);
const hearabouts_prediction *hearabouts_smooth_scores(hearabouts_smoother *smoother, const hearabouts_scores *scores);

/* Write the squared magnitudes of the unscaled DFT of `frame`, which it may overwrite, from 0 Hz to half the sample
   rate. fft_kiss.c defines it with KISS FFT. To use a board's own FFT, compile another definition instead. */
void hearabouts_compute_power_spectrum(float frame[HEARABOUTS_FFT_SIZE], float power[HEARABOUTS_BIN_COUNT]);

#ifdef __cplusplus
}
#endif

#endif
