/* Check each stage against the results of hearabouts in vectors/, which are little-endian float32. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "hearabouts.h"

#define WINDOW_SIZE (HEARABOUTS_WINDOW_FRAME_COUNT * HEARABOUTS_BAND_COUNT)
#define BLOCK_SIZE 101

typedef struct {
    const char *name;
    float tolerance, largest_error;
    int count;
} stage;

/* A rounding error in float can move an int8 activation by a whole step, hence the network's tolerance. */
static stage frontend = {"front end", 1e-3f, 0, 0}, network = {"network", 0.03f, 0, 0},
             smoother = {"smoother", 1e-4f, 0, 0}, pipeline = {"samples to scores", 0.05f, 0, 0};
static FILE *energies_file, *network_file;

static FILE *open_vector(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        exit(1);
    }
    return file;
}

static void record_error(stage *result, float error) {
    if (!(error <= result->largest_error)) result->largest_error = isnan(error) ? INFINITY : error;
    result->count++;
}

static void compare_scores(stage *result, const hearabouts_scores *actual, const hearabouts_scores *expected) {
    for (int index = 0; index < HEARABOUTS_CLASS_COUNT; index++)
        record_error(result, fabsf(actual->probabilities[index] - expected->probabilities[index]));
    record_error(result, fabsf(actual->outlier_score - expected->outlier_score) / (1 + fabsf(expected->outlier_score)));
}

static void check_window(const hearabouts_prediction *prediction, const hearabouts_stream *stream, void *context) {
    static hearabouts_stream expected;
    const hearabouts_stream *inputs = &expected;
    hearabouts_scores scores;
    (void)context;
    if (!fread(expected.energies, sizeof expected.energies, 1, energies_file) ||
        !fread(&expected.scores, sizeof expected.scores, 1, network_file)) {
        record_error(&frontend, INFINITY); /* one window too many */
        return;
    }
    compare_scores(&pipeline, &stream->scores, &expected.scores);
    record_error(&frontend, fabsf(stream->scores.sound_fraction - expected.scores.sound_fraction));
    if (prediction->label == HEARABOUTS_SILENCE) return;

    float mean = 0; /* Errors are relative, except in bands 30 dB below the mean, where rounding dominates. */
    for (int frame = 0; frame < HEARABOUTS_WINDOW_FRAME_COUNT; frame++)
        for (int band = 0; band < HEARABOUTS_BAND_COUNT; band++) mean += expected.energies[0][frame][band] / WINDOW_SIZE;
    for (int frame = 0; frame < HEARABOUTS_WINDOW_FRAME_COUNT; frame++)
        for (int band = 0; band < HEARABOUTS_BAND_COUNT; band++) {
            const float energy = expected.energies[0][frame][band];
            record_error(&frontend, fabsf(stream->energies[0][frame][band] - energy) / (energy + mean / 1000));
        }
    hearabouts_score_window(inputs->energies, &scores);
    compare_scores(&network, &scores, &expected.scores);
}

static void check_stream(void) {
    static hearabouts_stream stream;
    FILE *samples_file = open_vector("vectors/samples.f32");
    float samples[BLOCK_SIZE];
    energies_file = open_vector("vectors/energies.f32");
    network_file = open_vector("vectors/network.f32");
    for (size_t count; (count = fread(samples, sizeof(float), BLOCK_SIZE, samples_file));)
        hearabouts_push_samples(&stream, samples, count, check_window, NULL);
    if (fgetc(network_file) != EOF) record_error(&frontend, INFINITY); /* too few windows */
    fclose(samples_file);
    fclose(energies_file);
    fclose(network_file);
}

static void check_smoother(void) {
    static hearabouts_smoother state;
    FILE *input_file = open_vector("vectors/smoother_input.f32"), *output_file = open_vector("vectors/smoother_output.f32");
    float expected[HEARABOUTS_CLASS_COUNT + 2]; /* the probabilities, the in-distribution score and the label */
    hearabouts_scores scores;
    while (fread(&scores, sizeof scores, 1, input_file) && fread(expected, sizeof expected, 1, output_file)) {
        const hearabouts_prediction *actual = hearabouts_smooth_scores(&state, &scores);
        for (int index = 0; index < HEARABOUTS_CLASS_COUNT; index++)
            record_error(&smoother, fabsf(actual->probabilities[index] - expected[index]));
        record_error(&smoother, fabsf(actual->in_distribution_score - expected[HEARABOUTS_CLASS_COUNT]));
        record_error(&smoother, fabsf((float)actual->label - expected[HEARABOUTS_CLASS_COUNT + 1]));
    }
    fclose(input_file);
    fclose(output_file);
}

int main(void) {
    const stage *stages[] = {&frontend, &network, &smoother, &pipeline};
    bool has_failure = false;
    check_stream();
    check_smoother();
    for (size_t index = 0; index < sizeof stages / sizeof *stages; index++) {
        const stage *result = stages[index];
        const bool is_correct = result->count && result->largest_error <= result->tolerance;
        printf("%-6s %s: largest error %.1e, tolerance %.1e\n", is_correct ? "ok" : "FAILED", result->name,
               (double)result->largest_error, (double)result->tolerance);
        has_failure |= !is_correct;
    }
    return has_failure;
}
