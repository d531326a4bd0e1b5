/* A steady label from past windows alone, as `hearabouts listen` gives it.

   The scores are averaged exponentially. The label changes once another one has led by HEARABOUTS_SMOOTHER_MIN_LEAD,
   summed over consecutive windows. Until then, the last prediction in which the label led is repeated. */
#include <math.h>
#include <string.h>

#include "hearabouts.h"

static int find_largest_index(const float *values, int count) {
    int largest_index = 0;
    for (int index = 1; index < count; index++)
        if (values[index] > values[largest_index]) largest_index = index;
    return largest_index;
}

#if HEARABOUTS_HAS_DETECTOR
/* Return the fraction of known sound, as long as the window's, that has a higher outlier score. */
static float compute_p_value(const hearabouts_scores *scores) {
    const float shortness = -logf(fminf(scores->sound_fraction, 1)) / logf(HEARABOUTS_DURATION_RATIO);
    const float position = fminf(shortness, HEARABOUTS_DURATION_COUNT - 1);
    const int row = (int)position, next_row = row + (row + 1 < HEARABOUTS_DURATION_COUNT);
    const float *first = hearabouts_outlier_quantiles + row * HEARABOUTS_QUANTILE_COUNT;
    const float *second = hearabouts_outlier_quantiles + next_row * HEARABOUTS_QUANTILE_COUNT;
    int higher_count = 0;
    for (int index = 0; index < HEARABOUTS_QUANTILE_COUNT; index++)
        higher_count += first[index] + (position - (float)row) * (second[index] - first[index]) > scores->outlier_score;
    return (float)higher_count / HEARABOUTS_QUANTILE_COUNT;
}
#endif

/* Fill `prediction`, and give each class a score. The last score is for unknown sound. */
static void score_labels(const hearabouts_scores *average, hearabouts_prediction *prediction,
                         float label_scores[HEARABOUTS_CLASS_COUNT + 1]) {
    const int class_index = find_largest_index(average->probabilities, HEARABOUTS_CLASS_COUNT);
    float known_weight = 1;
    memcpy(prediction->probabilities, average->probabilities, sizeof prediction->probabilities);
    prediction->label = class_index;
    prediction->in_distribution_score = 1;
    if (HEARABOUTS_IS_MULTI_LABEL && average->probabilities[class_index] < HEARABOUTS_LABEL_THRESHOLD)
        prediction->label = HEARABOUTS_UNKNOWN;
#if HEARABOUTS_HAS_DETECTOR
    const float threshold = hearabouts_unknown_thresholds[class_index];
    const float p_value = prediction->in_distribution_score = compute_p_value(average);
    if (p_value < 2 * threshold) known_weight = p_value / (2 * threshold);
    if (p_value < threshold) prediction->label = HEARABOUTS_UNKNOWN;
#endif
    for (int index = 0; index < HEARABOUTS_CLASS_COUNT; index++)
        label_scores[index] = known_weight * average->probabilities[index];
    label_scores[HEARABOUTS_CLASS_COUNT] = (1 - known_weight) * average->probabilities[class_index];
}

const hearabouts_prediction *hearabouts_smooth_scores(hearabouts_smoother *smoother, const hearabouts_scores *scores) {
    if (!(scores->sound_fraction > 0)) {
        memset(smoother, 0, sizeof *smoother);
        smoother->prediction.label = HEARABOUTS_SILENCE;
        return &smoother->prediction;
    }
    if (smoother->window_count < UINT32_MAX) smoother->window_count++;
    const float mean_weight = 1 / (float)smoother->window_count;
    const float weight = mean_weight > HEARABOUTS_SMOOTHER_WINDOW_WEIGHT ? mean_weight : HEARABOUTS_SMOOTHER_WINDOW_WEIGHT;
    hearabouts_scores *average = &smoother->average;
    for (int index = 0; index < HEARABOUTS_CLASS_COUNT; index++)
        average->probabilities[index] += weight * (scores->probabilities[index] - average->probabilities[index]);
    average->outlier_score += weight * (scores->outlier_score - average->outlier_score);
    average->sound_fraction = scores->sound_fraction;

    hearabouts_prediction candidate;
    float label_scores[HEARABOUTS_CLASS_COUNT + 1];
    score_labels(average, &candidate, label_scores);
    const int best_index = find_largest_index(label_scores, HEARABOUTS_CLASS_COUNT + 1);
    smoother->lead += label_scores[best_index] - label_scores[smoother->label_index];
    if (best_index == smoother->label_index || smoother->lead >= HEARABOUTS_SMOOTHER_MIN_LEAD ||
        smoother->window_count == 1) {
        smoother->prediction = candidate;
        smoother->label_index = best_index;
        smoother->lead = 0;
    }
    return &smoother->prediction;
}

const char *hearabouts_get_label_name(int label) {
    return label == HEARABOUTS_SILENCE ? "(silence)" : label < 0 ? "(unknown)" : hearabouts_class_names[label];
}
