/* Builds ragged batches on the host. */
#include "tests/kernels/batch.h"

#include <math.h>
#include <string.h>

enum { SPARE_PAGES = 3, WILD_PAGE = 1 << 24 };

const kt_batch_shape kt_attention_batches[] = {
    {"first-token", .runs = {{1, 1, 1}}},
    {"page-edges", .runs = {{1, 1, 1}, {1, 1, 63}, {1, 1, 64}, {1, 1, 65}, {1, 1, 128}, {1, 1, 129}, {1, 1, 700}}},
    {"two-tokens", .runs = {{1, 2, 2}, {1, 2, 64}, {1, 2, 65}, {1, 2, 66}, {2, 2, 200, 300}}},
    {"one-to-four-tokens", .runs = {{1, 4, 4}, {1, 3, 65}, {1, 1, 300}, {1, 4, 130}, {1, 2, 513}, {1, 4, 67}}},
    {"one-long", .runs = {{1, 1, 5001}}},
    {"long-among-short", .runs = {{3, 1, 1, 100}, {1, 4, 3000}, {3, 1, 1, 100}}},
    {"many-short", .runs = {{150, 1, 1, 100}}, .padding_rows = 10, .padding_sequences = 10},
    {"prefill", .runs = {{1, 131, 131}}},
    {"chunks-and-decodes", .runs = {{2, 1, 1, 300}, {1, 37, 230}, {1, 1, 64}, {1, 64, 128}, {1, 5, 5}},
     .padding_rows = 3, .padding_sequences = 2},
    {"long-chunk", .runs = {{1, 1, 900}, {1, 300, 2100}}},
    {"peaked", .runs = {{1, 1, 1500}, {1, 3, 200}, {1, 9, 300}}, .scores = KT_PEAKED},
    {"growing", .runs = {{1, 1, 1500}, {1, 3, 200}, {1, 9, 300}}, .scores = KT_GROWING},
    {"falling", .runs = {{1, 1, 1500}, {1, 3, 200}}, .scores = KT_FALLING},
    {"far-below-zero", .runs = {{1, 1, 333}, {1, 2, 65}}, .scores = KT_FAR_BELOW_ZERO},
    {"junk-decodes", .runs = {{6, 1, 1, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    {"junk-chunks", .runs = {{3, 7, 7, 100}}, .padding_rows = 3, .padding_sequences = 1, .junk = true},
    {0},
};

const kt_batch_shape kt_store_batches[] = {
    {"one", .runs = {{1, 1, 70}}},
    {"mixed", .runs = {{5, 1, 1, 300}, {1, 131, 160}, {1, 4, 66}}, .padding_rows = 5, .padding_sequences = 2},
    {"junk", .runs = {{6, 1, 1, 200}}, .padding_rows = 2, .padding_sequences = 2, .junk = true},
    {0},
};

int64_t kt_batch_pairs(const kt_batch_shape *shape) {
    int64_t pairs = 0;
    for (const kt_run_of_sequences *run = shape->runs; run->count; run++)
        pairs += (int64_t)run->count * run->rows * (run->context + run->spread);
    return pairs;
}

static int32_t pages_of(const kt_batch *b, const lt_sequence *sequence) {
    return LT_CEIL_DIV(sequence->position + sequence->rows, b->shape.page_tokens);
}

static void make_sequences(kt_batch *b) {
    for (const kt_run_of_sequences *run = b->shape.runs; run->count; run++)
        b->host.sequences += run->count;
    b->host.sequences += b->shape.padding_sequences;
    b->sequence = kt_input(b->host.sequences, sizeof(lt_sequence));
    b->host.sequence = b->sequence->initial;
    for (const kt_run_of_sequences *run = b->shape.runs; run->count; run++) {
        for (int32_t i = 0; i < run->count; i++) {
            int32_t context = run->context + (int32_t)kt_below(run->spread + 1);
            int32_t s = b->real_sequences++;
            b->host.sequence[s] = (lt_sequence){b->host.sequences - 1 - s, b->real_rows, run->rows, context - run->rows,
                                                b->page_count + s};
            b->real_rows += run->rows;
            b->page_count += pages_of(b, &b->host.sequence[s]);
            b->longest = LT_MAX(b->longest, context);
            b->host.max_sequence_rows = LT_MAX(b->host.max_sequence_rows, run->rows);
        }
    }
    for (int32_t s = b->real_sequences; s < b->host.sequences; s++)
        b->host.sequence[s] = (lt_sequence){.first_row = b->real_rows};
    b->host.rows = b->real_rows + b->shape.padding_rows;
}

static void make_page_tables(kt_batch *b) {
    b->pages = kt_input(b->page_count + b->real_sequences, sizeof(int32_t));
    b->host.pages = b->pages->initial;
    b->page_count += SPARE_PAGES;
    int32_t *order = kt_allocate(b->page_count, sizeof *order);
    for (int32_t i = 0; i < b->page_count; i++)
        order[i] = i;
    kt_shuffle(++order, b->page_count - 1);
    int32_t *entry = b->pages->initial;
    for (int32_t s = 0; s < b->real_sequences; s++) {
        for (int32_t i = 0; i < pages_of(b, &b->host.sequence[s]); i++)
            *entry++ = *order++;
        *entry++ = WILD_PAGE;
    }
}

kt_batch kt_make_batch(const kt_batch_shape *shape) {
    kt_batch b = {.shape = *shape, .host.is_short = shape->is_short};
    b.shape.page_tokens = shape->page_tokens ? shape->page_tokens : LT_PAGE_TOKENS;
    make_sequences(&b);
    make_page_tables(&b);
    b.token = kt_input(b.host.rows, sizeof(int32_t));
    b.position = kt_input(b.host.rows, sizeof(int32_t));
    b.cache_row = kt_input(b.host.rows, sizeof(int32_t));
    b.host.token = b.token->initial;
    b.host.position = b.position->initial;
    b.host.cache_row = b.cache_row->initial;
    for (int32_t row = 0; row < b.host.rows; row++) {
        const lt_sequence *sequence = kt_sequence_of(&b, row);
        b.host.token[row] = sequence ? (int32_t)kt_below(100000) : 0;
        b.host.position[row] = sequence ? sequence->position + row - sequence->first_row : 0;
        b.host.cache_row[row] = sequence ? kt_cache_row(&b, sequence, b.host.position[row]) : -1;
    }
    if (shape->junk) {
        b.junk_row = b.host.sequence[1].first_row;
        b.junk_rows = b.host.sequence[1].rows;
    }
    return b;
}

lt_batch kt_device_batch(const kt_batch *batch) {
    lt_batch device = batch->host;
    device.sequence = kt_at(batch->sequence, 0);
    device.pages = kt_at(batch->pages, 0);
    device.token = kt_at(batch->token, 0);
    device.position = kt_at(batch->position, 0);
    device.cache_row = kt_at(batch->cache_row, 0);
    return device;
}

const lt_sequence *kt_sequence_of(const kt_batch *batch, int32_t row) {
    for (int32_t s = 0; s < batch->real_sequences; s++)
        if (row < batch->host.sequence[s].first_row + batch->host.sequence[s].rows)
            return &batch->host.sequence[s];
    return NULL;
}

int32_t kt_cache_row(const kt_batch *batch, const lt_sequence *sequence, int32_t position) {
    int32_t tokens = batch->shape.page_tokens;
    return batch->host.pages[sequence->first_page + position / tokens] * tokens + position % tokens;
}

bool kt_is_junk_row(const kt_batch *batch, int32_t row) {
    return row >= batch->real_rows || (row >= batch->junk_row && row < batch->junk_row + batch->junk_rows);
}

double kt_score_shift(const kt_batch *batch, const lt_sequence *sequence, int32_t position) {
    double along = (double)position / (sequence->position + sequence->rows);
    switch (batch->shape.scores) {
    case KT_PEAKED:
        return position % 197 == 130 ? 12 : 0;
    case KT_GROWING:
        return 120 * (along - 1);
    case KT_FALLING:
        return -120 * along;
    case KT_FAR_BELOW_ZERO:
        return -120;
    case KT_SINK:
        return position == 0 ? 12 : 0;
    default:
        return 0;
    }
}

lt_op_limits kt_attention_limits(int32_t heads, int32_t value_dim) {
    return (lt_op_limits){.rows = KT_MAX_ROWS,
                          .sequences = KT_MAX_SEQUENCES,
                          .context_tokens = KT_MAX_CONTEXT,
                          .heads = heads,
                          .value_dim = value_dim};
}

kt_rows kt_real_rows(const kt_batch *batch, const char *what, const kt_buffer *buffer, int32_t parts, int32_t width) {
    return (kt_rows){.what = what,
                     .buffer = buffer,
                     .rows = batch->real_rows,
                     .parts = parts,
                     .width = width,
                     .part_stride = width,
                     .junk_row = batch->junk_row,
                     .junk_rows = batch->junk_rows};
}

void kt_junk_unwritten(kt_buffer *cache) {
    uint8_t unwritten[16];
    memset(unwritten, 0xFF, sizeof unwritten);
    for (size_t i = 0; i < cache->count; i += sizeof unwritten)
        if (memcmp((char *)cache->initial + i, unwritten, sizeof unwritten) == 0)
            kt_junk(cache, i, sizeof unwritten);
}

void kt_softmax(double *scores, int32_t count) {
    double largest = -INFINITY;
    double sum = 0;
    for (int32_t i = 0; i < count; i++)
        largest = fmax(largest, scores[i]);
    for (int32_t i = 0; i < count; i++)
        sum += exp(scores[i] - largest);
    for (int32_t i = 0; i < count; i++)
        scores[i] = exp(scores[i] - largest) / sum;
}

kt_buffer *kt_random_angles(int32_t rows, int32_t pairs) {
    kt_buffer *angles = kt_input((size_t)rows * pairs * 2, sizeof(float));
    for (size_t i = 0; i < angles->count; i += 2) {
        float angle = kt_between(-4, 4);
        ((float *)angles->initial)[i] = 1.1F * cosf(angle);
        ((float *)angles->initial)[i + 1] = 1.1F * sinf(angle);
    }
    return angles;
}

void kt_rotate(double *values, int32_t dim, bool interleaved, const kt_buffer *angles, int32_t row) {
    for (int32_t i = 0; i < dim / 2; i++) {
        const float *angle = (const float *)angles->initial + row * dim + 2 * i;
        double *a = &values[interleaved ? 2 * i : i];
        double *b = a + (interleaved ? 1 : dim / 2);
        double old_a = *a;
        *a = old_a * angle[0] - *b * angle[1];
        *b = old_a * angle[1] + *b * angle[0];
    }
}

kt_bound kt_cache_bound(const lt_backend *backend, lt_dtype dtype) {
    if (dtype == LT_FP8)
        return (kt_bound){4e-2, backend->is_gpu ? 1.2e-2 : 1e-3};
    if (dtype == LT_BF16)
        return backend->is_gpu ? KT_BF16_BOUND : (kt_bound){4e-3, 3e-4};
    return KT_FLOAT_BOUND;
}
