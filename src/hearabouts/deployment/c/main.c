/* An example: print the scene of the mono, 16-bit, little-endian samples on stdin, with a line for each window. */
#include <stdio.h>
#include <string.h>

#include "hearabouts.h"

#define BLOCK_SIZE 64

static void print_prediction(const hearabouts_prediction *prediction, const hearabouts_stream *stream, void *context) {
    ++*(unsigned long *)context;
    printf("%.2f\t%s", (double)stream->frame_count * HEARABOUTS_HOP_SIZE / HEARABOUTS_SAMPLE_RATE,
           hearabouts_get_label_name(prediction->label));
    if (prediction->label >= 0) printf("\t%.2f", (double)prediction->probabilities[prediction->label]);
    for (int index = 0; HEARABOUTS_IS_MULTI_LABEL && prediction->label >= 0 && index < HEARABOUTS_CLASS_COUNT; index++)
        if (index != prediction->label && prediction->probabilities[index] >= HEARABOUTS_LABEL_THRESHOLD)
            printf("\t%s\t%.2f", hearabouts_get_label_name(index), (double)prediction->probabilities[index]);
    printf("\n");
    fflush(stdout);
}

int main(int argument_count, char **arguments) {
    static hearabouts_stream stream;
    unsigned char bytes[BLOCK_SIZE][2];
    float samples[BLOCK_SIZE];
    unsigned long window_count = 0;
    for (size_t count; argument_count == 1 && (count = fread(bytes, 2, BLOCK_SIZE, stdin));) {
        if (!stream.offset_count && count > 1 && !memcmp(bytes, "RIFF", 4)) break; /* Its format could be any. */
        for (size_t index = 0; index < count; index++)
            samples[index] = (float)(((bytes[index][0] | bytes[index][1] << 8) ^ 0x8000) - 0x8000) / 32768;
        hearabouts_push_samples(&stream, samples, count, print_prediction, &window_count);
    }
    if (window_count) return 0;
    fprintf(stderr, "expected at least %.2f s of raw samples on stdin, with no file header, as in:\n",
            (double)HEARABOUTS_WINDOW_FRAME_COUNT * HEARABOUTS_HOP_SIZE / HEARABOUTS_SAMPLE_RATE);
    fprintf(stderr, "  ffmpeg -i walk.wav -ac 1 -ar %d -f s16le - | %s\n", HEARABOUTS_SAMPLE_RATE, arguments[0]);
    return 1;
}
