/* Sequence parallelism and two-batch overlap.
 *
 * A sublayer's all-reduce becomes a reduce-scatter and an all-gather. Between the two each rank has only its own rows,
 * and does for those alone what all ranks would otherwise repeat. A still larger batch is also cut into two
 * micro-batches that take turns, so that the collectives of one run beside the work of the other:
 *
 *     main stream    run A           begin B   output A    run B           begin A   output B
 *     side stream    scatter B                 gather B    scatter A                 gather A
 *
 * The second micro-batch follows the first in every layer, as a later chunk of the same prompt would. */
#include "model/layers/sublayers.h"

#include "model/memory/budget.h"

/* The fewest rows that are divided, and that are cut in two, and what the first micro-batch is a multiple of. On a GPU
 * the division costs a second collective's latency, and the cut reads the weights twice, which costs most with experts.
 */
typedef struct thresholds {
    int32_t divided, cut, cut_with_experts, granule;
} thresholds;

static const thresholds on_gpu = {1024, 1024, 4096, 128}, on_cpu = {32, 64, 64, 8};

struct lt_micro_batch {
    lt_buffers buffers;
    const lt_sublayers *sublayers;
    lt_micro_batch *other; /* or NULL */
    lt_pass pass;
    lt_ticket pending, pending_state; /* of what the next work reads, and of lt_sublayers.state */
    int32_t next; /* the sublayer that begins next; past `end` once the last one's output is being gathered */
    lt_rank_rows owned;
};

/* ---- Slices of a pass ---- */

void lt_skip_rows(lt_pass *p, lt_buffers *b, int32_t rows) {
    int64_t values = (int64_t)rows * p->config->hidden_size;
    if (p->addend_count)
        p->addends = lt_advance(p, (void *)p->addends, values * p->addend_count);
    b->residual += values;
    b->normed = lt_advance(p, b->normed, values);
    b->delta = lt_advance(p, b->delta, values);
    b->angles += (int64_t)rows * p->config->rope.dim;
    if (lt_is_sparse(p))
        b->index.choice.cache_row += (int64_t)rows * b->index.choice.top_k;
    p->batch.rows -= rows;
    p->batch.token += rows;
    p->batch.position = b->position += rows;
    p->batch.cache_row = b->cache_row += rows;
}

static lt_pass slice_of(const lt_pass *p, const lt_sublayers *sublayers, lt_buffers *buffers, lt_part rows) {
    lt_pass slice = *p;
    *buffers = *p->buffers;
    slice.buffers = buffers;
    sublayers->skip_rows(&slice, buffers, rows.first);
    lt_skip_rows(&slice, buffers, rows.first);
    slice.batch.rows = rows.count;
    slice.slice_row += rows.first;
    return slice;
}

/* Gives a micro-batch its parts of the pass's sequences, in `host` and `device`. Returns how many there are. */
static int32_t take_sequences(lt_pass *slice, const lt_pass *p, lt_sequence *host, lt_sequence *device) {
    lt_batch *batch = &slice->batch;
    int32_t first = 0, count = 0;
    while (p->host_sequence[first].first_row + p->host_sequence[first].rows <= slice->slice_row)
        first++;
    /* The device may give a decoding sequence more rows than the host's copy has. */
    batch->max_sequence_rows = LT_MIN(batch->max_sequence_rows, 1 + LT_MAX_DRAFTS);
    for (int32_t end = slice->slice_row ? INT32_MAX : batch->rows;
         first + count < p->batch.sequences && p->host_sequence[first + count].first_row < end; count++) {
        host[count] = lt_cut_sequence(p->host_sequence[first + count], slice->slice_row, batch->rows);
        batch->max_sequence_rows = LT_MAX(batch->max_sequence_rows, host[count].rows);
    }
    p->ops->cut_batch(p->backend,
                      &(lt_cut_batch_params){count, slice->slice_row, batch->rows, p->batch.sequence + first, device});
    batch->sequence = device;
    slice->host_sequence = host;
    return batch->sequences = count;
}

/* ---- Collectives ---- */

lt_rank_rows lt_divide_rows(const lt_pass *p, int32_t rows) {
    int32_t ranks = p->model->group->ranks;
    lt_rank_rows owned = {0};
    for (int32_t rank = 0; rank < ranks; rank++)
        owned.of[rank] = rows / ranks + (rank < rows % ranks);
    return owned;
}

lt_ticket lt_gather_rows(const lt_pass *p, const lt_spread_rows *spread) {
    lt_group *group = p->model->group;
    if (group->is_alone)
        group->ops->repeat(p->backend, &(lt_repeat_params){spread->data, lt_bytes_before(spread, 1),
                                                           lt_bytes_before(spread, group->ranks)});
    return group->collectives->all_gather(group, spread);
}

static lt_spread_rows spread_of(const lt_micro_batch *m, struct lt_row_tensor tensor) {
    return (lt_spread_rows){.data = tensor.data, .rows = m->owned, .row_bytes = tensor.row_bytes, .overlaps = true};
}

static struct lt_row_tensor delta_of(const lt_pass *p) {
    return (struct lt_row_tensor){p->buffers->delta, lt_act_bytes(p, p->config->hidden_size)};
}

/* The tensors' addresses are those of row `row`. `pending` gets the last ticket. */
static void gather(const lt_micro_batch *m, lt_row_tensors tensors, int32_t row, lt_ticket *pending) {
    for (struct lt_row_tensor *t = tensors.of; t < tensors.of + LT_COUNT(tensors.of); t++) {
        if (!t->data)
            continue;
        t->data = (char *)t->data - row * t->row_bytes;
        const lt_spread_rows spread = spread_of(m, *t);
        lt_ticket ticket = lt_gather_rows(&m->pass, &spread);
        *pending = ticket ? ticket : *pending;
    }
}

static void await(lt_micro_batch *m) {
    lt_group *group = m->pass.model->group;
    group->collectives->await(group, m->pending);
    m->pending = 0;
}

void lt_sum_over_ranks(const lt_pass *p) {
    lt_group *group = p->model->group;
    if (p->micro_batch) {
        const lt_spread_rows spread = spread_of(p->micro_batch, delta_of(p));
        p->micro_batch->pending = group->collectives->reduce_scatter(
            group, &spread, (char *)spread.data + lt_bytes_before(&spread, group->rank));
    } else if (lt_divides_attention(p->model->share.layout)) {
        group->collectives->all_reduce(group, p->buffers->delta, (size_t)p->batch.rows * p->config->hidden_size, false);
    }
}

/* ---- The schedule ---- */

/* Takes the rank's own rows on to the next sublayer, and starts to gather what that reads, or after the last its
 * output. The router runs while the rows travel. */
static void begin_next(lt_micro_batch *m) {
    const lt_sublayers *sublayers = m->sublayers;
    int32_t rank = m->pass.model->group->rank, index = m->next++;
    await(m);
    if (index == sublayers->end) {
        gather(m, (lt_row_tensors){{delta_of(&m->pass)}}, 0, &m->pending);
        return;
    }
    const lt_layer_weights *w = &m->pass.model->weights.layers[index / 2];
    const lt_part rows = {lt_rows_before(&m->owned, rank), m->owned.of[rank]};
    lt_buffers buffers;
    const lt_pass own = slice_of(&m->pass, sublayers, &buffers, rows);
    gather(m, sublayers->begin(sublayers, &own, index), rows.first, &m->pending);
    if (index % 2 && w->router.rows)
        gather(m, lt_route(&own, w), rows.first, &m->pending);
}

void lt_before_output(const lt_pass *p) {
    if (p->micro_batch && p->micro_batch->other)
        begin_next(p->micro_batch->other);
}

static void run_next(lt_micro_batch *m) {
    int32_t index = m->next - 1;
    if (m->other && index % 2 == 0)
        m->sublayers->plan_attention(&m->pass);
    await(m);
    if (m->next == m->sublayers->end) /* the state is final, and can travel beside the last sublayer */
        gather(m, m->sublayers->state(m->sublayers, &m->pass), 0, &m->pending_state);
    m->sublayers->run(m->sublayers, &m->pass, index);
    if (!m->other)
        begin_next(m);
}

static void run_divided(lt_pass *p, const lt_sublayers *sublayers, int32_t cut, lt_sequence *host_sequences) {
    lt_micro_batch batches[2];
    int32_t count = cut ? 2 : 1;
    for (int32_t i = 0, sequences = 0; i < count; i++) {
        lt_micro_batch *m = &batches[i];
        const lt_part rows = i + 1 < count ? (lt_part){0, cut} : (lt_part){cut, p->batch.rows - cut};
        *m = (lt_micro_batch){.sublayers = sublayers,
                              .owned = lt_divide_rows(p, rows.count),
                              .next = sublayers->first,
                              .other = cut ? &batches[1 - i] : NULL};
        m->pass = slice_of(p, sublayers, &m->buffers, rows);
        m->pass.micro_batch = m;
        if (cut)
            sequences +=
                take_sequences(&m->pass, p, host_sequences + sequences, p->buffers->exchange.sequences + sequences);
    }
    begin_next(&batches[0]);
    for (int32_t turn = 0; turn < count * (sublayers->end - sublayers->first); turn++)
        run_next(&batches[turn % count]);
    for (lt_micro_batch *m = batches; m < batches + count; m++) {
        if (m->next == sublayers->end)
            begin_next(m);
        await(m);
        p->model->group->collectives->await(p->model->group, m->pending_state);
    }
    if (cut)
        sublayers->plan_attention(p);
    p->addends = p->buffers->delta;
    p->addend_count = 1;
}

/* The first row of the second micro-batch, or 0 for none. It lies in a prompt, since the device may move the rows of
 * the last sequences that decode. A rank whose collectives are left out has nothing to overlap. */
static int32_t cut_of(const lt_pass *p, const thresholds *least) {
    bool overlaps = !p->model->group->is_alone || p->backend->options.collectives == LT_COLLECTIVES_SIMULATED;
    if (!overlaps || p->batch.rows < (p->config->n_routed_experts ? least->cut_with_experts : least->cut))
        return 0;
    int32_t cut = p->batch.rows / 2 / least->granule * least->granule;
    for (int32_t i = p->batch.sequences - 1; i >= 0; i--) {
        const lt_sequence *s = &p->host_sequence[i];
        if (s->position == LT_FROM_SLOT && cut > s->first_row && cut <= s->first_row + s->rows)
            cut = s->first_row / least->granule * least->granule;
    }
    return cut >= p->model->group->ranks ? cut : 0;
}

void lt_run_sublayers(lt_pass *p, const lt_sublayers *sublayers) {
    const thresholds *least = p->backend->is_gpu ? &on_gpu : &on_cpu;
    /* Gathering the state at the end costs more than one layer gains. */
    if (p->model->divides_rows && p->host_sequence && sublayers->end - sublayers->first > 2 &&
        p->batch.rows >= LT_MAX(least->divided, p->model->group->ranks)) {
        lt_sequence host_sequences[LT_MAX_BATCH + 1];
        run_divided(p, sublayers, cut_of(p, least), host_sequences);
        return;
    }
    for (int32_t index = sublayers->first; index < sublayers->end; index++) {
        sublayers->begin(sublayers, p, index);
        sublayers->run(sublayers, p, index);
    }
}
