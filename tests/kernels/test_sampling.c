/* Sampling and scoring. Every back end must draw the very token that a sort in double precision gives, or, where
 * float32 could decide otherwise, one of the few that are as right. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/exchange_ops.h"
#include "tests/kernels/values.h"

enum { MAX_ROWS = 2048, MAX_VOCAB = 129280, ALTERNATIVES = 4 };

typedef enum inputs { SMOOTH, TIED, MASKED, BAD_ROWS, DRAFTS, SAME_ROWS, TOKEN_MASKS } inputs;
static const char *const input_names[] = {"smooth", "tied", "masked", "bad-rows", "drafts", "same-rows", "token-masks"};

typedef struct ranked {
    double value;
    int32_t token;
} ranked;

typedef struct prediction {
    bool bad;
    double log_sum;
    int32_t allowed[ALTERNATIVES];
    int32_t top[LT_MAX_TOP_LOGPROBS];
} prediction;

typedef struct sample_case {
    int32_t rows, vocab;
    inputs kind;
    bool drafting;
    kt_buffer *logits, *row, *slots, *seen, *bias, *masks, *out, *target;
    kt_buffer *halves; /* or NULL: half of each logit, which is given twice, as `logits` and as `added` */
    prediction *want;

    /* With `ranks` above 0 the vocabulary is divided among them, and `whole` gets the draws from undivided rows. */
    int32_t ranks, width;
    kt_buffer *shards, *proposals, *weighings, *whole;
} sample_case;

static const float *logits_of(const sample_case *c, int32_t row) {
    return (float *)c->logits->initial + (size_t)row * c->vocab;
}

static const lt_sample_row *row_of(const sample_case *c, int32_t row) {
    return (lt_sample_row *)c->row->initial + row;
}

static lt_slot_state *slot_of(const sample_case *c, int32_t row) {
    return (lt_slot_state *)c->slots->initial + row_of(c, row)->slot;
}

/* ---- The reference ---- */

static ranked order[MAX_VOCAB];

static int by_falling_value(const void *left, const void *right) {
    const ranked *a = left;
    const ranked *b = right;
    return a->value > b->value ? -1 : a->value < b->value ? 1 : a->token - b->token;
}

static void predict_logprobs(const sample_case *c, int32_t row, int32_t top_count) {
    prediction *want = &c->want[row];
    const float *logits = logits_of(c, row);
    double sum = 0;
    for (int32_t i = 0; i < c->vocab; i++) {
        want->bad |= isnan(logits[i]) || logits[i] == INFINITY;
        sum += exp((double)logits[i]);
        order[i] = (ranked){logits[i], i};
    }
    want->log_sum = log(sum);
    if (want->bad || top_count == 0)
        return;
    qsort(order, c->vocab, sizeof *order, by_falling_value);
    for (int32_t i = 0; i < top_count; i++)
        want->top[i] = order[i].token;
}

static double adjusted_logit(const sample_case *c, int32_t row, int32_t token) {
    const lt_sampling *s = &row_of(c, row)->sampling;
    size_t at = (size_t)row_of(c, row)->slot * c->vocab + token;
    int32_t mask = row_of(c, row)->mask;
    if (mask &&
        !(((uint32_t *)c->masks->initial)[(mask - 1) * LT_CEIL_DIV(c->vocab, 32) + token / 32] & 1U << token % 32))
        return -INFINITY;
    double value = logits_of(c, row)[token];
    int32_t seen = ((uint16_t *)c->seen->initial)[at], times = seen % LT_SEEN_IN_PROMPT;
    for (int32_t i = 1; i <= row_of(c, row)->drafts; i++)
        times += slot_of(c, row)->token[i] == token && times < LT_SEEN_COUNT_MASK;
    if (lt_sampling_has_penalties(s) && (seen || times)) {
        value *= value > 0 ? 1.0 / s->repetition_penalty : s->repetition_penalty;
        value -= times * (double)s->frequency_penalty + (times ? s->presence_penalty : 0);
    }
    return value + (s->has_bias ? ((float *)c->bias->initial)[at] : 0);
}

static double relative_probability(const lt_sampling *s, int32_t place) {
    return exp((order[place].value - order[0].value) / s->temperature);
}

static int32_t with_ties(int32_t kept, int32_t vocab) {
    while (kept < vocab && order[kept].value == order[kept - 1].value)
        kept++;
    return kept;
}

/* How many of `order` pass the filters, with their thresholds eased by `slack`. */
static int32_t count_kept(const lt_sampling *s, int32_t vocab, double slack) {
    int32_t kept = with_ties(s->top_k ? LT_MIN(s->top_k, vocab) : vocab, vocab);
    if (s->top_p < 1) {
        double total = 0;
        for (int32_t i = 0; i < kept; i++)
            total += relative_probability(s, i);
        int32_t count = 1;
        double sum = 1;
        while (count < kept && sum < (s->top_p + slack) * total)
            sum += relative_probability(s, count++);
        kept = with_ties(count, vocab);
    }
    while (kept > 1 && relative_probability(s, kept - 1) < LT_MIN(s->min_p * (1 - slack), 1))
        kept--;
    return kept;
}

/* Gives the winner, and the runner-up if it is too close to call. */
static void race(const lt_sampling *s, int32_t position, int32_t kept, int32_t *allowed) {
    ranked best = {-INFINITY, 0};
    ranked second = best;
    for (int32_t i = 0; i < kept; i++) {
        double noise = -log(-log((double)lt_sampling_uniform(s->seed, position, order[i].token)));
        ranked entry = {(order[i].value - order[0].value) / s->temperature + noise, order[i].token};
        second = entry.value > best.value ? best : entry.value > second.value ? entry : second;
        best = entry.value > best.value ? entry : best;
    }
    allowed[0] = best.token;
    allowed[1] = best.value - second.value < 1e-4 ? second.token : best.token;
}

static void predict_draw(const sample_case *c, int32_t row) {
    const lt_sampling *s = &row_of(c, row)->sampling;
    prediction *want = &c->want[row];
    predict_logprobs(c, row, s->top_logprobs);
    if (want->bad)
        return;
    for (int32_t i = 0; i < c->vocab; i++)
        order[i] = (ranked){adjusted_logit(c, row, i), i};
    qsort(order, c->vocab, sizeof *order, by_falling_value);
    int32_t position = row_of(c, row)->position;
    if (position == LT_FROM_SLOT)
        position = slot_of(c, row)->position + row_of(c, row)->drafts + 1;
    for (int32_t i = 0; i < ALTERNATIVES; i++)
        want->allowed[i] = order[0].token;
    if (s->temperature > 0) {
        race(s, position, count_kept(s, c->vocab, -2e-5), want->allowed);
        race(s, position, count_kept(s, c->vocab, 2e-5), want->allowed + 2);
    }
}

/* ---- Checks ---- */

static void check_logprob(const sample_case *c, int32_t row, const char *what, lt_token_logprob got) {
    double want = c->want[row].bad ? NAN : logits_of(c, row)[got.token] - c->want[row].log_sum;
    kt_expect(isnan(want) ? isnan(got.logprob) : got.logprob == want || fabs(got.logprob - want) < 1e-4,
              "row %d: the %s token %d has logprob %g for %g", row, what, got.token, got.logprob, want);
}

static void check_sampled_row(const sample_case *c, int32_t row) {
    const lt_sampling *s = &row_of(c, row)->sampling;
    const lt_sampled *got = (lt_sampled *)c->out->got + row;
    const prediction *want = &c->want[row];
    lt_slot_state slot = ((lt_slot_state *)c->slots->got)[row_of(c, row)->slot], want_slot = *slot_of(c, row);
    int32_t token = c->drafting ? slot.token[1 + row_of(c, row)->drafts] : got->chosen.token;
    bool allowed = false;
    for (int32_t i = 0; i < ALTERNATIVES; i++)
        allowed |= token == want->allowed[i];
    if (!kt_expect(allowed, "row %d: token %d for %d (temperature %g, top_k %d, top_p %g, min_p %g%s%s)", row, token,
                   want->allowed[0], s->temperature, s->top_k, s->top_p, s->min_p,
                   lt_sampling_has_penalties(s) ? ", penalties" : "", s->has_bias ? ", bias" : ""))
        return;
    if (c->drafting)
        want_slot.token[1 + row_of(c, row)->drafts] = token;
    kt_expect(memcmp((char *)&slot, (char *)&want_slot, sizeof slot) == 0, "row %d: its slot has changed", row);
    if (c->drafting)
        return;
    if (c->ranks)
        kt_expect(token == ((lt_sampled *)c->whole->got)[row].chosen.token, "row %d: one rank draws another token",
                  row);
    check_logprob(c, row, "chosen", got->chosen);
    for (int32_t i = 0; !want->bad && i < s->top_logprobs; i++)
        if (kt_expect(got->top[i].token == want->top[i], "row %d: top token %d is %d for %d", row, i, got->top[i].token,
                      want->top[i]))
            check_logprob(c, row, "top", got->top[i]);
}

/* Pearson's statistic over 8 tokens passes 30 once in ten thousand times. */
static void check_distribution(const sample_case *c) {
    double probability[8] = {0};
    double counts[8] = {0};
    double total = 0;
    for (int32_t i = 0; i < 8; i++) {
        probability[i] = exp((double)logits_of(c, 0)[i] / row_of(c, 0)->sampling.temperature);
        total += probability[i];
    }
    for (int32_t row = 0; row < c->rows; row++)
        counts[((lt_sampled *)c->out->got)[row].chosen.token & 7]++;
    double statistic = 0;
    for (int32_t i = 0; i < 8; i++) {
        double expected = c->rows * probability[i] / total;
        statistic += pow(counts[i] - expected, 2) / expected;
    }
    kt_expect(statistic < 30, "the draws do not follow the distribution: chi-squared is %g", statistic);
}

static void check_sample(const void *context, const lt_backend *backend) {
    const sample_case *c = context;
    (void)backend;
    for (int32_t row = 0; row < c->rows; row++)
        if (row_of(c, row)->slot >= 0)
            check_sampled_row(c, row);
    if (c->kind == SAME_ROWS)
        check_distribution(c);
}

/* The ranks write into the same buffers, which stands for the all-gathers. */
static void queue_shards(const sample_case *c, lt_backend *backend, lt_sample_params sample) {
    const lt_exchange_ops *ops = kt_exchange_ops(backend);
    lt_shard_sample_params p = {sample, .width = c->width, .ranks = c->ranks, .proposals = kt_at(c->proposals, 0),
                                .weighings = kt_at(c->weighings, 0)};
    for (int32_t turn = 0; turn < 2 * c->ranks; turn++) {
        p.rank = turn % c->ranks;
        p.first_token = LT_MIN(p.rank * c->width, c->vocab);
        p.tokens = LT_MIN(c->width, c->vocab - p.first_token);
        p.sample.logits = kt_at(c->shards, (size_t)p.rank * c->rows * c->width);
        (turn < c->ranks ? ops->propose : ops->weigh)(backend, &p);
    }
    ops->choose(backend, &p);
}

static void queue_sample(const void *context, lt_backend *backend) {
    const sample_case *c = context;
    lt_sample_params p = {c->rows,
                          c->vocab,
                          kt_at(c->halves ? c->halves : c->logits, 0),
                          kt_at(c->row, 0),
                          kt_at(c->slots, 0),
                          kt_at(c->seen, 0),
                          kt_at(c->bias, 0),
                          c->drafting ? NULL : kt_at(c->out, 0),
                          kt_at(c->masks, 0),
                          kt_at(c->halves, 0)};
    if (c->ranks) {
        queue_shards(c, backend, p);
        p.out = kt_at(c->whole, 0);
    }
    backend->ops->sample(backend, &p);
}

/* ---- Cases ---- */

static void fill_logits(const sample_case *c, int32_t row) {
    float *logits = (float *)c->logits->initial + (size_t)row * c->vocab;
    float deviation = kt_between(0.5F, 4);
    float offset = kt_between(-20, 20) * (float)(row % 2);
    kt_fill_normal(logits, c->vocab, deviation);
    for (int32_t i = 0; i < c->vocab; i++) {
        logits[i] = c->kind == TIED ? rintf(logits[i]) : logits[i] + offset + kt_between(0, 0.1F);
        if (c->kind == MASKED && i % (row % 2 ? 3 : c->vocab / 2) != 1)
            logits[i] = -INFINITY;
        if (c->kind == SAME_ROWS)
            logits[i] = (float)(i * 3 % 8) / 3;
    }
    if (c->kind == BAD_ROWS && row % 2)
        logits[row % 3 ? kt_below(c->vocab) : (uint32_t)c->vocab - 1] = row % 4 == 1 ? NAN : INFINITY;
}

/* A third of the tokens are seen, some so often that their count is full. */
static void fill_slot(const sample_case *c, int32_t slot, const lt_sampling *s) {
    static const uint16_t marks[] = {LT_SEEN_IN_PROMPT, LT_SEEN_IN_PROMPT | 1, 1, 3, LT_SEEN_COUNT_MASK, 0xFFFF};
    size_t first = (size_t)slot * c->vocab;
    kt_writable(c->slots, slot, 1);
    if (lt_sampling_has_penalties(s)) {
        for (int32_t i = 0; i < c->vocab; i++)
            ((uint16_t *)c->seen->initial)[first + i] = kt_below(3) ? 0 : marks[kt_below(LT_COUNT(marks))];
    }
    for (int32_t i = 0; s->has_bias && i < c->vocab; i++)
        ((float *)c->bias->initial)[first + i] = kt_below(4) ? 0 : kt_below(2) ? -100 : kt_between(-3, 3);
}

/* Rows take no mask, or one that allows the last token and none, a few or half of the others. The bits past the
 * vocabulary are set. */
static int32_t fill_mask(const sample_case *c, int32_t row) {
    int32_t words = lt_mask_words(c->vocab), index = c->rows - 1 - row;
    uint32_t *mask = (uint32_t *)c->masks->initial + (size_t)index * words;
    for (int32_t i = 0; i < words; i++)
        mask[i] = row % 5 == 0   ? 0
                  : row % 5 == 1 ? (uint32_t)(kt_below(16) == 0) << kt_below(32)
                                 : kt_below(UINT32_MAX);
    mask[words - 1] |= ~0U << (c->vocab - 1) % 32;
    return row % 5 == 4 ? 0 : index + 1;
}

/* Drafts are the likeliest token, which penalties must notice, or any other. */
static void fill_drafts(const sample_case *c, int32_t row) {
    int32_t likeliest = 0;
    for (int32_t i = 0; i < c->vocab; i++)
        likeliest = logits_of(c, row)[i] > logits_of(c, row)[likeliest] ? i : likeliest;
    for (int32_t i = 1; i <= row_of(c, row)->drafts; i++)
        slot_of(c, row)->token[i] = kt_below(3) ? likeliest : (int32_t)kt_below(c->vocab);
    slot_of(c, row)->position = row;
}

/* Fields left at 0 that are off at 1 are set so by `run`. */
static const lt_sampling settings[] = {
    {.temperature = 0.7F, .top_k = 40, .top_p = 0.9F, .min_p = 0.02F, .top_logprobs = 5},
    {.temperature = 0, .top_logprobs = LT_MAX_TOP_LOGPROBS},
    {.temperature = 1},
    {.temperature = 0.6F, .top_p = 0.95F},
    {.temperature = 5, .top_k = 3},
    {.temperature = 3, .min_p = 0.6F, .top_logprobs = 1},
    {.temperature = 0, .repetition_penalty = 1.5F, .frequency_penalty = 0.3F, .presence_penalty = 0.7F},
    {.temperature = 1.2F, .top_k = 1000, .top_p = 0.5F, .repetition_penalty = 1.3F, .has_bias = true},
    {.temperature = 0},
    {.temperature = 4, .top_p = 0.1F},
    {.temperature = 4, .top_k = 6, .top_p = 0.5F},
    {.temperature = 0, .has_bias = true, .top_logprobs = 3},
    {.temperature = 1, .presence_penalty = -2},
    {.temperature = 1, .frequency_penalty = 0.5F, .top_k = 5},
    {.temperature = 0.8F, .repetition_penalty = 0.5F},
    {.temperature = 2, .top_k = 1},
    {.temperature = 2, .top_p = 1e-6F},
    {.temperature = 2, .min_p = 1},
    {.temperature = 1, .top_k = INT32_MAX},
    {.temperature = 1e-3F},
    {.temperature = 100, .top_p = 0.999F},
};

static sample_case make_case(inputs kind, int32_t rows, int32_t vocab) {
    sample_case c = {.rows = rows, .vocab = vocab, .kind = kind};
    c.logits = kt_input((size_t)rows * vocab, sizeof(float));
    c.want = kt_allocate(rows, sizeof *c.want);
    return c;
}

/* The logits past the end of a shard are left as NaN. */
static void divide_vocabulary(sample_case *c, int32_t ranks) {
    c->ranks = ranks;
    c->width = LT_ROUND_UP(LT_CEIL_DIV(c->vocab, ranks), 8);
    c->shards = kt_input((size_t)ranks * c->rows * c->width, sizeof(float));
    c->proposals = kt_output((size_t)ranks * c->rows, sizeof(lt_proposal));
    c->weighings = kt_output((size_t)ranks * c->rows, sizeof(lt_weighing));
    c->whole = kt_output(c->rows, sizeof(lt_sampled));
    for (int64_t row = 0; row < c->rows; row++)
        for (int64_t i = 0; i < c->vocab; i++)
            ((float *)c->shards->initial)[(i / c->width * c->rows + row) * c->width + i % c->width] =
                logits_of(c, (int32_t)row)[i];
}

/* With SAME_ROWS, half of the rows differ only in their seed and half only in their position. */
static void run_on(int32_t ranks, inputs kind, int32_t rows, int32_t padding, int32_t vocab) {
    if (!kt_begin((int64_t)rows * vocab > 1200000 ? KT_LARGE : 0, "sample %s vocab=%d rows=%d/%d ranks=%d",
                  input_names[kind], vocab, rows - padding, rows, ranks))
        return;
    sample_case c = make_case(kind, rows, vocab);
    c.row = kt_input(rows, sizeof(lt_sample_row));
    c.drafting = kind == DRAFTS;
    c.slots = kt_output(rows + 1, sizeof(lt_slot_state));
    c.seen = kt_input((size_t)(rows + 1) * vocab, sizeof(uint16_t));
    c.bias = kt_input((size_t)(rows + 1) * vocab, sizeof(float));
    c.masks = kt_input((size_t)rows * lt_mask_words(vocab), sizeof(uint32_t));
    c.out = kt_output(rows, sizeof(lt_sampled));
    for (int32_t row = 0; row < rows; row++) {
        lt_sampling s = kind == SAME_ROWS ? (lt_sampling){.temperature = 0.8F} : settings[row % LT_COUNT(settings)];
        s.seed = kind == SAME_ROWS ? (uint64_t)LT_MIN(row, rows / 2) : lt_mix64(kt_below(UINT32_MAX));
        s.top_p = s.top_p == 0 ? 1 : s.top_p;
        if (ranks > 1 && !lt_suits_candidates(&s))
            s.top_k = 0;
        s.repetition_penalty = s.repetition_penalty == 0 ? 1 : s.repetition_penalty;
        s.top_logprobs = LT_MIN(s.top_logprobs, kind == MASKED ? 2 : c.drafting ? 0 : vocab);
        int32_t drafts = kind == SAME_ROWS ? 0 : (int32_t)kt_below(LT_MAX_DRAFTS + !c.drafting);
        int32_t position = kind != SAME_ROWS && kt_below(2) ? LT_FROM_SLOT : LT_MAX(row, rows / 2) + 1;
        int32_t slot = row < rows - padding ? rows - row : -1;
        ((lt_sample_row *)c.row->initial)[row] =
            (lt_sample_row){slot, position, drafts, s, kind == TOKEN_MASKS ? fill_mask(&c, row) : 0};
        if (slot < 0)
            continue;
        kt_writable(c.out, row, 1);
        fill_logits(&c, row);
        fill_drafts(&c, row);
        fill_slot(&c, rows - row, &s);
        predict_draw(&c, row);
    }
    if (ranks > 1)
        divide_vocabulary(&c, ranks);
    else if (c.drafting && padding)
        c.halves = kt_input(c.logits->count, sizeof(float));
    for (size_t i = 0; c.halves && i < c.halves->count; i++)
        ((float *)c.halves->initial)[i] = ((float *)c.logits->initial)[i] / 2;
    kt_run(queue_sample, check_sample, &c);
}

static void run(inputs kind, int32_t rows, int32_t padding, int32_t vocab) {
    run_on(1, kind, rows, padding, vocab);
}

static void draws(void) {
    for (inputs kind = SMOOTH; kind <= DRAFTS; kind++) {
        run(kind, 630, 0, 37);
        run(kind, 128, 2, 1003);
        run(kind, 24, 3, 4100);
    }
    run(SMOOTH, 21, 0, 2);
}

static void published_vocabularies(void) {
    run(SMOOTH, 1, 0, MAX_VOCAB);
    run(SMOOTH, 8, 3, 50257);
    run(SMOOTH, 24, 3, MAX_VOCAB);
    run(DRAFTS, 5, 1, MAX_VOCAB);
    run(TIED, 12, 0, 102400);
    run(BAD_ROWS, 4, 0, 49152);
    run(MASKED, 4, 0, 49152);
    run(TOKEN_MASKS, 12, 1, MAX_VOCAB);
    run(TOKEN_MASKS, 90, 2, 4999);
}

/* Of 37 tokens, the last three of eight ranks have none. */
static void shards(void) {
    for (inputs kind = SMOOTH; kind <= DRAFTS; kind++) {
        run_on(8, kind, 630, 0, 37);
        run_on(3, kind, 128, 2, 1003);
        run_on(2, kind, 24, 3, 8300);
    }
    run_on(64, SMOOTH, 42, 0, 4999);
    run_on(8, SMOOTH, 8, 0, MAX_VOCAB);
    run_on(2, SMOOTH, 24, 3, MAX_VOCAB);
    run_on(4, TIED, 12, 0, 102400);
}

static void distribution(void) {
    run(SAME_ROWS, MAX_ROWS, 0, 8);
}

static void queue_score(const void *context, lt_backend *backend) {
    const sample_case *c = context;
    backend->ops->score(
        backend, &(lt_score_params){c->rows, c->vocab, kt_at(c->logits, 0), kt_at(c->target, 0), kt_at(c->out, 0)});
}

static void check_score(const void *context, const lt_backend *backend) {
    const sample_case *c = context;
    (void)backend;
    for (int32_t row = 0; row < c->rows; row++) {
        lt_scored got = ((lt_scored *)c->out->got)[row];
        check_logprob(c, row, "target", (lt_token_logprob){((int32_t *)c->target->initial)[row], got.logprob});
        kt_expect(c->want[row].bad ? got.argmax >= 0 && got.argmax < c->vocab : got.argmax == c->want[row].top[0],
                  "row %d: argmax %d for %d", row, got.argmax, c->want[row].top[0]);
    }
}

static void scores(void) {
    static const int32_t sizes[][2] = {{1, 37}, {131, 1003}, {2, MAX_VOCAB}};
    for (inputs kind = SMOOTH; kind <= BAD_ROWS; kind++) {
        for (size_t i = 0; i < LT_COUNT(sizes); i++) {
            if (!kt_begin(0, "score %s vocab=%d rows=%d", input_names[kind], sizes[i][1], sizes[i][0]))
                continue;
            sample_case c = make_case(kind, sizes[i][0], sizes[i][1]);
            c.target = kt_input(c.rows, sizeof(int32_t));
            c.out = kt_output(c.rows, sizeof(lt_scored));
            for (int32_t row = 0; row < c.rows; row++) {
                ((int32_t *)c.target->initial)[row] = row ? (int32_t)kt_below(c.vocab) : c.vocab - 1;
                fill_logits(&c, row);
                predict_logprobs(&c, row, 1);
            }
            kt_run(queue_score, check_score, &c);
        }
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS, .sequences = MAX_ROWS, .logit_rows = MAX_ROWS, .vocab = MAX_VOCAB});
    const struct CMUnitTest tests[] = {KT_TESTS(draws), KT_TESTS(published_vocabularies), KT_TESTS(shards),
                                       KT_TESTS(distribution), KT_TESTS(scores)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
