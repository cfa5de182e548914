#include "client/measure/eval_statistics.h"

#include "client/measure/report.h"

#include <math.h>

static const double Z_95 = 1.959964;

lt_estimate lt_estimate_accuracy(const size_t *right, size_t questions, size_t repeats) {
    double count = (double)questions, total = 0, variance = 0;
    for (size_t i = 0; i < questions; i++)
        total += (double)right[i];
    double share = total / (count * (double)repeats), spread = share * (1 - share);
    for (size_t i = 0; i < questions; i++)
        variance += pow((double)right[i] / (double)repeats - share, 2) / count;
    /* The effective sample size: the number of independent answers whose mean would have this variance. */
    double samples = spread > 0 ? count * fmin(spread / variance, (double)repeats) : count;
    double weight = Z_95 * Z_95 / samples;
    double middle = (share + weight / 2) / (1 + weight);
    double reach = sqrt(weight * spread + weight * weight / 4) / (1 + weight);
    return (lt_estimate){share, fmax(0, middle - reach), fmin(1, middle + reach)};
}

lt_estimate lt_estimate_perplexity(const lt_window_score *windows, size_t count) {
    double logprob = 0, tokens = 0, squares = 0, samples = 0;
    for (size_t i = 0; i < count; i++) {
        logprob += windows[i].logprob;
        tokens += (double)windows[i].tokens;
        samples += windows[i].tokens > 0;
    }
    double mean = logprob / tokens;
    for (size_t i = 0; i < count; i++)
        squares += pow(windows[i].logprob - mean * (double)windows[i].tokens, 2);
    double reach = samples > 1 ? Z_95 * sqrt(squares * samples / (samples - 1)) / tokens : NAN;
    return (lt_estimate){exp(-mean), exp(-mean - reach), exp(-mean + reach)};
}

json_t *lt_estimate_to_json(lt_estimate estimate) {
    return json_pack("{s:o, s:o, s:o}", "value", lt_json_figure(estimate.value), "low", lt_json_figure(estimate.low),
                     "high", lt_json_figure(estimate.high));
}
