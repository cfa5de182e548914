/* MoE dispatch and combine for expert parallelism, and the embedding look-up and logits of a sharded vocabulary. */
#include "kernels/comm/links.h"
#include "kernels/cpu/sampling.h"
#include "kernels/numbers.h"

static void pack_values(lt_packet packet, const float *x, uint8_t *to) {
    float *scales = (float *)(to + lt_packet_scale_offset(packet));
    if (packet.dtype == LT_FP8) {
        for (int32_t i = 0; i < packet.dim; i++) {
            float *scale = scales + i / LT_SCALE_BLOCK;
            if (i % LT_SCALE_BLOCK == 0) {
                *scale = lt_fp8_scale(lt_largest_magnitude(x + i, LT_MIN(packet.dim - i, LT_SCALE_BLOCK)));
                *scale = packet.binary_scales ? lt_raise_to_power_of_two(*scale) : *scale;
            }
            to[i] = lt_to_fp8(x[i] / *scale);
        }
    } else if (packet.dtype == LT_NVFP4) {
        *scales = lt_largest_magnitude(x, packet.dim) / LT_NVFP4_RANGE;
        for (int32_t i = 0; i < packet.dim; i += LT_NVFP4_GROUP)
            ((uint8_t *)(scales + 1))[i / LT_NVFP4_GROUP] = lt_to_fp4(x + i, *scales, to + i / 2);
    } else {
        memcpy(to, x, sizeof *x * packet.dim);
    }
}

static void dequant_values(lt_packet packet, const uint8_t *from, float *x) {
    const float *scales = (const float *)(from + lt_packet_scale_offset(packet));
    for (int32_t i = 0; i < packet.dim; i++) {
        if (packet.dtype == LT_FP8)
            x[i] = lt_from_fp8(from[i]) * scales[i / LT_SCALE_BLOCK];
        else if (packet.dtype == LT_NVFP4)
            x[i] = lt_from_e2m1(from[i / 2] >> i % 2 * 4) *
                   lt_from_fp8(((const uint8_t *)(scales + 1))[i / LT_NVFP4_GROUP]) * *scales;
        else
            x[i] = ((const float *)from)[i];
    }
}

static void dispatch(lt_backend *backend, const lt_dispatch_params *p) {
    (void)backend;
    int32_t top_k = p->packet.top_k, experts = p->routing.experts;
    for (int64_t at = 0; at < (int64_t)p->copies * p->rows; at++) {
        int64_t row = at % p->rows;
        int32_t moved = (int32_t)(at / p->rows) * experts / p->copies;
        uint8_t *packet = (uint8_t *)p->packets + at * lt_packet_bytes(p->packet);
        pack_values(p->packet, (const float *)p->x + row * p->packet.dim, packet);
        memcpy(packet + lt_packet_weight_offset(p->packet), p->routing.weight + row * top_k, sizeof(float) * top_k);
        for (int32_t j = 0; j < top_k; j++) {
            int32_t expert = p->routing.expert[row * top_k + j];
            ((int32_t *)(packet + lt_packet_expert_offset(p->packet)))[j] =
                expert < 0 ? -1 : (expert + moved) % experts;
        }
    }
}

/* Returns whether any of the row's experts is held here. */
static bool list_row(const lt_receive_params *p, int32_t row, const int32_t *expert, const float *weight) {
    const lt_routing *held = &p->held;
    bool is_needed = false;
    for (int32_t j = 0, slot = row * held->top_k; j < held->top_k; j++, slot++) {
        uint32_t own = (uint32_t)expert[j] - (uint32_t)p->first_expert;
        /* What a failed exchange leaves may name an expert twice. */
        bool is_held = own < (uint32_t)held->experts && held->count[own] < p->rows;
        held->expert[slot] = is_held ? (int32_t)own : -1;
        held->weight[slot] = weight[j];
        if (is_held)
            held->slots[(size_t)own * p->rows + held->count[own]++] = slot;
        is_needed |= is_held;
    }
    return is_needed;
}

static void receive(lt_backend *backend, const lt_receive_params *p) {
    (void)backend;
    memset(p->held.count, 0, sizeof *p->held.count * p->held.experts);
    for (int32_t row = 0; row < p->rows; row++) {
        if (!p->packets) {
            list_row(p, row, p->all.expert + row * p->held.top_k, p->all.weight + row * p->held.top_k);
            continue;
        }
        const uint8_t *packet = (const uint8_t *)p->packets + (size_t)row * lt_packet_bytes(p->packet);
        if (list_row(p, row, (const int32_t *)(packet + lt_packet_expert_offset(p->packet)),
                     (const float *)(packet + lt_packet_weight_offset(p->packet))))
            dequant_values(p->packet, packet, (float *)p->x + (size_t)row * p->packet.dim);
    }
}

static void combine(lt_backend *backend, const lt_combine_params *p) {
    (void)backend;
    int64_t dim = p->dim, top_k = p->routing.top_k;
#pragma omp parallel for if (lt_cpu_worth_threads(p->rows * top_k * dim))
    for (int64_t row = 0; row < p->rows; row++) {
        float *out = (float *)p->out + row * dim;
        int64_t extra = row - p->first_extra;
        if (extra >= 0 && extra < p->extra_rows)
            memmove(out, (const float *)p->extra + extra * dim, sizeof *out * dim);
        else
            memset(out, 0, sizeof *out * dim);
        for (int64_t slot = row * top_k; slot < (row + 1) * top_k; slot++)
            for (int64_t i = 0; p->routing.expert[slot] >= 0 && i < dim; i++)
                out[i] += ((const float *)p->results)[slot * dim + i];
    }
}

static void look_up(lt_backend *backend, const lt_look_up_params *p) {
    (void)backend;
    size_t bytes = sizeof(uint16_t) * p->table.cols;
    for (int32_t row = 0; row < p->rows; row++) {
        int32_t own = p->wraps ? p->token[row] % p->table.rows : p->token[row] - p->first_token;
        if (own >= 0 && own < p->table.rows)
            memcpy((char *)p->out + bytes * row, (const char *)p->table.data + bytes * own, bytes);
        else
            memset((char *)p->out + bytes * row, 0, bytes);
        p->index[row] = row;
    }
}

static void join_logits(lt_backend *backend, const lt_join_logits_params *p) {
    (void)backend;
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t first = 0; first < p->vocab; first += p->width)
            memcpy(p->out + row * p->vocab + first, p->parts + first * p->rows + row * p->width,
                   sizeof *p->out * LT_MIN(p->width, p->vocab - first));
}

static void repeat(lt_backend *backend, const lt_repeat_params *p) {
    (void)backend;
    for (size_t at = p->own_bytes; at < p->bytes; at += p->own_bytes)
        memcpy((char *)p->data + at, p->data, LT_MIN(p->own_bytes, p->bytes - at));
}

const lt_exchange_ops lt_cpu_exchange_ops = {
    .dispatch = dispatch,
    .receive = receive,
    .combine = combine,
    .look_up = look_up,
    .join_logits = join_logits,
    .propose = lt_cpu_propose,
    .weigh = lt_cpu_weigh,
    .choose = lt_cpu_choose,
    .repeat = repeat,
};
