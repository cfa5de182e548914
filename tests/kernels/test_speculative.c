/* The operations of ops/speculative.h. */
#include <math.h>
#include <string.h>

#include "tests/kernels/values.h"

enum { VOCAB = 3, MAX_CHECKS = 600, MAX_DIM = 7168, EACH = 1 + LT_MAX_DRAFTS };

/* ---- accept ---- */

enum { SLOTS, SEEN, ACCEPTED, DRAFT_SEQUENCE, DRAFT_TOKEN, LAST_ROW, OUTPUTS };

typedef struct accept_case {
    int32_t checks;
    bool has_drafter;
    kt_buffer *check, *sequence, *sampled, *out[OUTPUTS];
    void *want[OUTPUTS];
} accept_case;

static void queue_accept(const void *context, lt_backend *backend) {
    const accept_case *c = context;
    lt_accept_params p = {c->checks,
                          VOCAB,
                          kt_at(c->check, 0),
                          kt_at(c->sequence, 0),
                          kt_at(c->sampled, 0),
                          kt_at(c->out[SLOTS], 0),
                          kt_at(c->out[SEEN], 0),
                          .accepted = kt_at(c->out[ACCEPTED], 0)};
    if (c->has_drafter) {
        p.draft_sequence = kt_at(c->out[DRAFT_SEQUENCE], 0);
        p.draft_token = kt_at(c->out[DRAFT_TOKEN], 0);
        p.last_row = kt_at(c->out[LAST_ROW], 0);
    }
    backend->ops->accept(backend, &p);
}

static void check_accept(const void *context, const lt_backend *backend) {
    const accept_case *c = context;
    (void)backend;
    for (int i = 0; i < OUTPUTS; i++)
        kt_expect(memcmp(c->out[i]->got, c->want[i], c->out[i]->count * c->out[i]->size) == 0, "output %d differs", i);
}

/* Decides first how many drafts are right. Those after the first wrong one may be right again. */
static void fill_check(const accept_case *c, int32_t index) {
    int32_t s = c->checks - 1 - index, slot = (index + 1) % c->checks, first = index * EACH;
    int32_t drafts = c->has_drafter ? (int32_t)kt_below(EACH) : 0, right = (int32_t)kt_below(drafts + 1);
    int32_t before = drafts ? 0 : (int32_t)kt_below(50), position = 1 + (int32_t)kt_below(1000);
    lt_check check = {s, first, drafts, first + 1, kt_below(2)};
    ((lt_check *)c->check->initial)[index] = check;
    ((lt_sequence *)c->sequence->initial)[s] =
        (lt_sequence){.slot = slot, .rows = before + 1 + drafts, .position = position};

    lt_slot_state *given = (lt_slot_state *)c->out[SLOTS]->initial + slot,
                  *want = (lt_slot_state *)c->want[SLOTS] + slot;
    uint16_t *seen = (uint16_t *)c->want[SEEN] + slot * VOCAB;
    for (int32_t i = 0; i <= drafts; i++) {
        int32_t token = (int32_t)kt_below(VOCAB);
        ((lt_sampled *)c->sampled->initial)[first + i].chosen.token = token;
        if (i < drafts)
            given->token[1 + i] = want->token[1 + i] = i == right ? (token + 1) % VOCAB : token;
        if (i == right)
            want->token[0] = token;
        if (i <= right && check.has_penalties && seen[token] % LT_SEEN_IN_PROMPT < LT_SEEN_COUNT_MASK)
            seen[token]++;
        if (c->has_drafter)
            ((int32_t *)c->want[DRAFT_TOKEN])[check.draft_row + i] = token;
    }
    want->position = position + before + 1 + right;
    ((int32_t *)c->want[ACCEPTED])[index] = right;
    if (!c->has_drafter)
        return;
    ((int32_t *)c->want[LAST_ROW])[index] = check.draft_row + right;
    ((lt_sequence *)c->out[DRAFT_SEQUENCE]->initial)[s].position = before ? 0 : LT_FROM_SLOT;
    ((lt_sequence *)c->want[DRAFT_SEQUENCE])[s].position = before ? 0 : position + 1;
}

static void run_accept(int32_t checks, int32_t padding, bool has_drafter) {
    static const uint16_t marks[] = {0, 2, LT_SEEN_IN_PROMPT, LT_SEEN_COUNT_MASK - 1, 0xFFFF};
    if (!kt_begin(0, "accept checks=%d/%d drafter=%d", checks - padding, checks, has_drafter))
        return;
    accept_case c = {.checks = checks, .has_drafter = has_drafter};
    c.check = kt_input(checks, sizeof(lt_check));
    c.sequence = kt_input(checks, sizeof(lt_sequence));
    c.sampled = kt_input((size_t)checks * EACH, sizeof(lt_sampled));
    c.out[SLOTS] = kt_output(checks, sizeof(lt_slot_state));
    c.out[SEEN] = kt_output((size_t)checks * VOCAB, sizeof(uint16_t));
    c.out[ACCEPTED] = kt_output(checks, sizeof(int32_t));
    c.out[DRAFT_SEQUENCE] = kt_output(checks, sizeof(lt_sequence));
    c.out[DRAFT_TOKEN] = kt_output((size_t)checks * EACH + 1, sizeof(int32_t));
    c.out[LAST_ROW] = kt_output(checks, sizeof(int32_t));
    for (int32_t i = 0; i < checks * VOCAB; i++)
        ((uint16_t *)c.out[SEEN]->initial)[i] = marks[kt_below(LT_COUNT(marks))];
    for (int i = 0; i < OUTPUTS; i++)
        c.want[i] =
            memcpy(kt_allocate(c.out[i]->count, c.out[i]->size), c.out[i]->initial, c.out[i]->count * c.out[i]->size);
    for (int32_t i = 0; i < checks - padding; i++)
        fill_check(&c, i);
    for (int32_t i = checks - padding; i < checks; i++) {
        ((lt_check *)c.check->initial)[i] = (lt_check){.sequence = -1};
        if (has_drafter)
            ((int32_t *)c.want[LAST_ROW])[i] = 0;
    }
    kt_run(queue_accept, check_accept, &c);
}

static void acceptance(void) {
    for (int has_drafter = 0; has_drafter <= 1; has_drafter++) {
        run_accept(1, 0, has_drafter);
        run_accept(MAX_CHECKS, 70, has_drafter);
    }
}

/* ---- draft_input ---- */

enum { TABLE_ROWS = 11, INPUT_ROWS = 9 };

static const float eps = 1e-2F;

typedef struct input_case {
    int32_t dim;
    kt_matrix table;
    kt_buffer *token, *source, *hidden, *norm[2], *out, *residual;
} input_case;

static void queue_input(const void *context, lt_backend *backend) {
    const input_case *c = context;
    backend->ops->draft_input(backend, &(lt_draft_input_params){INPUT_ROWS, kt_at(c->token, 0), kt_at(c->source, 0),
                                                                kt_device_matrix(&c->table), kt_at(c->hidden, 0),
                                                                kt_at(c->norm[0], 0), kt_at(c->norm[1], 0), eps,
                                                                kt_at(c->out, 0), kt_at(c->residual, 0)});
}

static void input_formula(const void *context, const lt_backend *backend, int32_t row, int32_t half, double *want) {
    const input_case *c = context;
    (void)backend;
    int32_t source = c->source ? ((int32_t *)c->source->initial)[row] : row;
    double squares = 0;
    for (int32_t i = 0; i < c->dim; i++) {
        if (source < 0)
            want[i] = 0;
        else if (half == 0)
            want[i] = kt_load(c->table.data->initial, LT_BF16, ((int32_t *)c->token->initial)[row] * c->dim + i);
        else
            want[i] = ((float *)c->hidden->initial)[source * c->dim + i];
        squares += want[i] * want[i];
    }
    for (int32_t i = 0; i < c->dim; i++)
        want[i] *= ((float *)c->norm[half]->initial)[i] / sqrt(squares / c->dim + eps);
}

static void check_input(const void *context, const lt_backend *backend) {
    const input_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){"out", c->out, INPUT_ROWS, 2, c->dim, .stride = 2 * c->dim, .part_stride = c->dim,
                             .formula = input_formula, .bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND});
    for (int32_t i = 0; i < INPUT_ROWS * c->dim; i++)
        kt_expect(((float *)c->residual->got)[i] == 0, "element %d of the residual is not cleared", i);
}

static void run_input(int32_t dim, bool gathers) {
    if (!kt_begin(0, "draft_input dim=%d gathers=%d", dim, gathers))
        return;
    input_case c = {.dim = dim, .table = kt_random_matrix(LT_BF16, 1, TABLE_ROWS, dim)};
    c.token = kt_input(INPUT_ROWS, sizeof(int32_t));
    c.source = gathers ? kt_input(INPUT_ROWS, sizeof(int32_t)) : NULL;
    c.hidden = kt_input((size_t)INPUT_ROWS * dim, KT_ACT);
    c.out = kt_output((size_t)INPUT_ROWS * 2 * dim, KT_ACT);
    c.residual = kt_output((size_t)INPUT_ROWS * dim, sizeof(float));
    kt_fill_normal(c.hidden->initial, (size_t)INPUT_ROWS * dim, 3);
    for (int half = 0; half < 2; half++) {
        c.norm[half] = kt_input(dim, sizeof(float));
        kt_fill_normal(c.norm[half]->initial, dim, 1);
    }
    for (int32_t row = 0; row < INPUT_ROWS; row++) {
        ((int32_t *)c.token->initial)[row] = (int32_t)kt_below(TABLE_ROWS);
        if (gathers)
            ((int32_t *)c.source->initial)[row] = row % 4 ? INPUT_ROWS - row : -1;
    }
    kt_run(queue_input, check_input, &c);
}

static void inputs(void) {
    for (int gathers = 0; gathers <= 1; gathers++) {
        run_input(160, gathers);
        run_input(MAX_DIM, gathers);
    }
}

/* ---- markov_embed ---- */

typedef struct markov_case {
    int32_t dim, draft;
    kt_matrix table, weight;
    kt_buffer *row, *slots, *hidden, *out;
} markov_case;

static void queue_markov(const void *context, lt_backend *backend) {
    const markov_case *c = context;
    backend->ops->markov_embed(backend, &(lt_markov_embed_params){INPUT_ROWS, c->draft, c->dim, kt_at(c->row, 0),
                                                                  kt_at(c->slots, 0), kt_device_matrix(&c->table),
                                                                  kt_at(c->hidden, 0), kt_at(c->weight.data, 0),
                                                                  kt_at(c->out, 0)});
}

static void check_markov(const void *context, const lt_backend *backend) {
    const markov_case *c = context;
    const void *weight = c->weight.data->initial;
    int32_t rank = (int32_t)c->out->count / INPUT_ROWS;
    (void)backend;
    for (int32_t row = 0; row < INPUT_ROWS; row++) {
        int32_t slot = ((lt_sample_row *)c->row->initial)[row].slot;
        lt_slot_state want = slot < 0 ? (lt_slot_state){0} : ((lt_slot_state *)c->slots->initial)[slot];
        double logit = 0;
        for (int32_t i = 0; i < rank; i++) {
            double embedding = kt_load(c->table.data->initial, LT_BF16, want.token[c->draft] * rank + i);
            kt_expect(((float *)c->out->got)[row * rank + i] == embedding, "row %d: element %d differs", row, i);
            logit += kt_load(weight, LT_BF16, c->dim + i) * embedding;
        }
        if (slot < 0)
            continue;
        for (int32_t i = 0; i < c->dim; i++)
            logit += kt_load(weight, LT_BF16, i) * ((float *)c->hidden->initial)[row * c->dim + i];
        const lt_slot_state *got = (lt_slot_state *)c->slots->got + slot;
        double confidence = 1 / (1 + exp(-logit));
        want.confidence[c->draft] = got->confidence[c->draft];
        kt_expect(fabs(got->confidence[c->draft] - confidence) < 1e-5, "row %d: confidence %g for %g", row,
                  got->confidence[c->draft], confidence);
        kt_expect(memcmp((const char *)got, (const char *)&want, sizeof want) == 0, "row %d: its slot has changed",
                  row);
    }
}

static void markov(void) {
    static const int32_t sizes[][2] = {{96, 32}, {4096, 256}, {5120, 256}, {MAX_DIM, 512}};
    for (int32_t i = 0; i < (int32_t)LT_COUNT(sizes); i++) {
        int32_t dim = sizes[i][0], rank = sizes[i][1];
        if (!kt_begin(0, "markov_embed dim=%d rank=%d", dim, rank))
            continue;
        markov_case c = {dim, i ? i + 1 : 0, .table = kt_random_matrix(LT_BF16, 1, TABLE_ROWS, rank)};
        c.row = kt_input(INPUT_ROWS, sizeof(lt_sample_row));
        c.slots = kt_output(INPUT_ROWS, sizeof(lt_slot_state));
        c.hidden = kt_input((size_t)INPUT_ROWS * dim, KT_ACT);
        c.weight = kt_random_matrix(LT_BF16, 1, 1, dim + rank);
        c.out = kt_output((size_t)INPUT_ROWS * rank, KT_ACT);
        kt_fill_normal(c.hidden->initial, c.hidden->count, 1);
        for (int32_t row = 0; row < INPUT_ROWS; row++) {
            ((lt_sample_row *)c.row->initial)[row].slot = INPUT_ROWS - 2 - row; /* the last is padding */
            ((lt_slot_state *)c.slots->initial)[row].token[c.draft] = (int32_t)kt_below(TABLE_ROWS);
        }
        kt_run(queue_markov, check_markov, &c);
    }
}

/* ---- share_drafts ---- */

/* The first check is a prompt's of so many rows, and the last is padding. The others offer drafts. */
enum { PROMPT_ROWS = 7 };

typedef struct share_case {
    int32_t checks;
    kt_buffer *offer, *slots, *check, *sequence, *sample, *source, *out;
    lt_draft_share *want;
} share_case;

static void queue_share(const void *context, lt_backend *backend) {
    const share_case *c = context;
    backend->ops->share_drafts(backend,
                               &(lt_share_drafts_params){c->checks, kt_at(c->offer, 0), kt_at(c->slots, 0),
                                                         kt_at(c->check, 0), kt_at(c->sequence, 0), kt_at(c->sample, 0),
                                                         kt_at(c->source, 0), kt_at(c->out, 0)});
}

static void check_share(const void *context, const lt_backend *backend) {
    const share_case *c = context;
    (void)backend;
    for (int32_t i = 1, first = 1; i < c->checks - 1; first += 1 + c->want[i++].verified) {
        const lt_draft_offer *offer = (lt_draft_offer *)c->offer->initial + i;
        const lt_draft_share *got = (lt_draft_share *)c->out->got + i;
        const lt_check *check = (lt_check *)c->check->got + i;
        const lt_sequence *sequence = (lt_sequence *)c->sequence->got + i;
        int32_t drafts = c->want[i].verified, row = first + PROMPT_ROWS - 1;
        if (!kt_expect(got->verified == drafts, "check %d verifies %d drafts for %d", i, got->verified, drafts))
            return;
        for (int32_t d = 0; d < offer->drafts; d++)
            kt_expect(got->survival[d] == c->want[i].survival[d], "check %d: survival %d differs", i, d);
        kt_expect(check->drafts == drafts && check->first_sample == first && sequence->first_row == row &&
                      sequence->rows == 1 + drafts,
                  "check %d is misplaced", i);
        for (int32_t d = 0; d <= drafts; d++) {
            const lt_sample_row *sample = (lt_sample_row *)c->sample->got + first + d;
            kt_expect(sample->slot == offer->sample.slot && sample->drafts == d &&
                          sample->sampling.seed == (uint64_t)i && sample->mask == (i % 2 ? i + d : 0) &&
                          ((int32_t *)c->source->got)[first + d] == row + d,
                      "check %d: sample %d is wrong", i, d);
        }
    }
}

/* Hands out the drafts one at a time, each to the likeliest one that is left. */
static void predict_shares(const share_case *c, int32_t total) {
    for (; total > 0; total--) {
        int32_t best = 0, best_rank = -1;
        for (int32_t i = 1; i < c->checks - 1; i++) {
            int32_t next = c->want[i].verified;
            if (next == ((lt_draft_offer *)c->offer->initial)[i].drafts)
                continue;
            int32_t rank = (int32_t)(c->want[i].survival[next] * 0xFFFF) * EACH + LT_MAX_DRAFTS - next;
            best = rank > best_rank ? i : best;
            best_rank = LT_MAX(rank, best_rank);
        }
        c->want[best].verified++;
    }
}

/* Returns the drafts that the check has before they are shared. A third of the confidences tie or are not numbers. */
static int32_t fill_offer(const share_case *c, int32_t i, int32_t first, int32_t each) {
    static const float special[] = {0, 1, 0.5F, NAN};
    int32_t slot = c->checks - 1 - i, offered = kt_below(3) ? LT_MAX_DRAFTS : (int32_t)kt_below(EACH);
    int32_t drafts = LT_MIN(offered, each);
    ((lt_draft_offer *)c->offer->initial)[i] =
        (lt_draft_offer){offered, {slot, LT_FROM_SLOT, 0, {.seed = i}, i % 2 * i}};
    ((lt_check *)c->check->initial)[i] = (lt_check){.sequence = i, .first_sample = first, .drafts = drafts};
    ((lt_sequence *)c->sequence->initial)[i] =
        (lt_sequence){.slot = slot, .first_row = first + PROMPT_ROWS - 1, .rows = 1 + drafts};
    float survival = 1, *confidence = ((lt_slot_state *)c->slots->initial)[slot].confidence;
    for (int32_t d = 0; d < offered; d++) {
        confidence[d] = kt_below(3) ? kt_between(0, 1) : special[kt_below(LT_COUNT(special))];
        c->want[i].survival[d] = survival *= isnan(confidence[d]) ? 0 : confidence[d];
    }
    return drafts;
}

static void run_share(int32_t offers, int32_t each) {
    if (!kt_begin(offers > MAX_CHECKS ? KT_LARGE : 0, "share_drafts checks=%d drafts=%d", offers, each))
        return;
    share_case c = {.checks = offers + 2};
    c.offer = kt_input(c.checks, sizeof(lt_draft_offer));
    c.slots = kt_input(c.checks, sizeof(lt_slot_state));
    c.check = kt_output(c.checks, sizeof(lt_check));
    c.sequence = kt_output(c.checks, sizeof(lt_sequence));
    c.sample = kt_output((size_t)c.checks * EACH, sizeof(lt_sample_row));
    c.source = kt_output((size_t)c.checks * EACH, sizeof(int32_t));
    c.out = kt_output(c.checks, sizeof(lt_draft_share));
    c.want = kt_allocate(c.checks, sizeof *c.want);
    int32_t samples = 0;
    for (int32_t i = 1; i <= offers; i++)
        samples += 1 + fill_offer(&c, i, 1 + samples, each);
    predict_shares(&c, samples - offers);
    kt_writable(c.check, 1, offers);
    kt_writable(c.sequence, 1, offers);
    kt_writable(c.sample, 1, samples);
    kt_writable(c.source, 1, samples);
    kt_run(queue_share, check_share, &c);
}

static void sharing(void) {
    static const int32_t offers[] = {1, 2, 33, MAX_CHECKS, 4094};
    for (size_t i = 0; i < LT_COUNT(offers); i++)
        for (int32_t each = 0; each <= LT_MAX_DRAFTS; each++)
            run_share(offers[i], each);
}

int main(int argc, char **argv) {
    kt_start(argc, argv, (lt_op_limits){.rows = MAX_CHECKS, .sequences = MAX_CHECKS, .hidden_dim = MAX_DIM});
    const struct CMUnitTest tests[] = {KT_TESTS(acceptance), KT_TESTS(inputs), KT_TESTS(markov), KT_TESTS(sharing)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
