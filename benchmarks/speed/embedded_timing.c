/* Classify SECONDS of the float32 samples in FILE from a new stream, REPEATS times. Print the shortest time. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "hearabouts.h"

static void ignore_prediction(const hearabouts_prediction *prediction, const hearabouts_stream *stream, void *context) {
    (void)prediction, (void)stream, (void)context;
}

int main(int argument_count, char **arguments) {
    static hearabouts_stream stream;
    static float samples[10 * HEARABOUTS_SAMPLE_RATE];
    FILE *file = argument_count == 4 ? fopen(arguments[1], "rb") : NULL;
    if (!file || !fread(samples, sizeof samples, 1, file)) return 1;
    double shortest_seconds = 1e9;
    for (int repeat = 0; repeat < atoi(arguments[3]); repeat++) {
        const clock_t start = clock();
        memset(&stream, 0, sizeof stream);
        hearabouts_push_samples(&stream, samples, atoi(arguments[2]) * HEARABOUTS_SAMPLE_RATE, ignore_prediction, NULL);
        const double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
        shortest_seconds = seconds < shortest_seconds ? seconds : shortest_seconds;
    }
    printf("%f\n", shortest_seconds);
    return 0;
}
