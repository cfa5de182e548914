/* Speculative decoding's small operations, as ops/speculative.h specifies them. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"

static void accept_one(const lt_accept_params *p, int32_t index) {
    const lt_check *check = &p->check[index];
    const lt_sequence *sequence = &p->sequence[check->sequence];
    const lt_sampled *drawn = p->sampled + check->first_sample;
    lt_slot_state *slot = &p->slots[sequence->slot];
    int32_t accepted = 0;
    while (accepted < check->drafts && drawn[accepted].chosen.token == slot->token[1 + accepted])
        accepted++;
    p->accepted[index] = accepted;
    slot->token[0] = drawn[accepted].chosen.token;
    slot->position = sequence->position + sequence->rows - check->drafts + accepted;

    for (int32_t i = 0; check->has_penalties && i <= accepted; i++) {
        uint16_t *seen = p->seen + (size_t)sequence->slot * p->vocab + drawn[i].chosen.token;
        *seen = lt_seen_again(*seen);
    }
    if (!p->draft_token)
        return;
    for (int32_t i = 0; i <= check->drafts; i++)
        p->draft_token[check->draft_row + i] = drawn[i].chosen.token;
    if (p->draft_sequence[check->sequence].position == LT_FROM_SLOT)
        p->draft_sequence[check->sequence].position = sequence->position + 1;
    p->last_row[index] = check->draft_row + accepted;
}

void lt_cpu_accept(lt_backend *backend, const lt_accept_params *p) {
    (void)backend;
    for (int32_t i = 0; i < p->checks; i++) {
        if (p->check[i].sequence >= 0)
            accept_one(p, i);
        else if (p->draft_token)
            p->last_row[i] = 0;
    }
}

void lt_cpu_draft_input(lt_backend *backend, const lt_draft_input_params *p) {
    (void)backend;
    const uint16_t *table = p->table.data;
    int32_t dim = p->table.cols;
    memset(p->residual, 0, sizeof(float) * p->rows * dim);
    for (int64_t row = 0; row < p->rows; row++) {
        float *out = (float *)p->out + row * 2 * dim;
        int64_t source = p->source ? p->source[row] : row;
        if (source < 0) {
            memset(out, 0, sizeof(float) * 2 * dim);
            continue;
        }
        lt_cpu_dequantize(table + (int64_t)p->token[row] * dim, LT_BF16, 1, dim, out);
        lt_cpu_rms_norm(out, p->embedding_norm, p->eps, dim, out);
        lt_cpu_rms_norm((const float *)p->hidden + source * dim, p->hidden_norm, p->eps, dim, out + dim);
    }
}

void lt_cpu_markov_embed(lt_backend *backend, const lt_markov_embed_params *p) {
    (void)backend;
    int32_t rank = p->table.cols;
    for (int64_t row = 0; row < p->rows; row++) {
        lt_slot_state *slot = p->row[row].slot < 0 ? NULL : &p->slots[p->row[row].slot];
        int64_t token = slot ? slot->token[p->draft] : 0;
        float *out = (float *)p->out + row * rank;
        lt_cpu_dequantize((const uint16_t *)p->table.data + token * rank, LT_BF16, 1, rank, out);
        if (!slot)
            continue;
        const uint16_t *weight = p->weight;
        float logit = 0;
        for (int32_t i = 0; i < p->dim; i++)
            logit += lt_from_bf16(weight[i]) * ((const float *)p->hidden)[row * p->dim + i];
        for (int32_t i = 0; i < rank; i++)
            logit += lt_from_bf16(weight[p->dim + i]) * out[i];
        slot->confidence[p->draft] = 1 / (1 + expf(-logit));
    }
}

/* Finds the lowest priority that is verified a bit at a time, from the top. */
void lt_cpu_share_drafts(lt_backend *backend, const lt_share_drafts_params *p) {
    (void)backend;
    int32_t total = 0;
    for (int32_t i = 0; i < p->checks; i++)
        total += lt_begin_share(p, i);
    uint32_t lowest = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
        int32_t count = 0;
        for (int32_t i = 0; i < p->checks; i++)
            count += lt_drafts_from(p, i, lowest | bit);
        lowest |= count >= total ? bit : 0;
        if (count == total)
            break;
    }
    for (int32_t i = 0, shift = 0; i < p->checks; i++)
        shift = lt_end_share(p, i, lowest, shift);
}
