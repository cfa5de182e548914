/* Dividing a model among ranks. No part is ever rounded again: parts of a quantised width are whole scale blocks or lie
 * within one, whose scale they take along. */
#include "model/parallel/shard.h"

#include <errno.h>

enum { COLUMN_UNIT = 16 };

static int check_heads(const lt_model_config *c, int32_t ranks, lt_error *error) {
    const char *advice = c->n_routed_experts ? "; --dp-attention divides no heads" : "";
    int32_t kv_heads = LT_MAX(c->num_key_value_heads, 1);
    if (c->num_attention_heads % ranks)
        return lt_fail(error, -EINVAL, "--tp %d does not divide the model's %d attention heads%s", ranks,
                       c->num_attention_heads, advice);
    if (c->o_groups % ranks)
        return lt_fail(error, -EINVAL, "--tp %d does not divide the model's %d groups of heads (o_groups)%s", ranks,
                       c->o_groups, advice);
    if (kv_heads % ranks && ranks % kv_heads)
        return lt_fail(error, -EINVAL, "--tp %d is neither a divisor nor a multiple of the model's %d KV heads", ranks,
                       kv_heads);
    return 0;
}

int lt_layout_check(const lt_model_config *config, lt_layout layout, lt_error *error) {
    if (layout.ranks <= 1)
        return 0;
    if (lt_routed_slots_travel(layout) && !config->n_routed_experts)
        return lt_fail(error, -EINVAL, "%s needs a model with experts, and this one is dense",
                       layout.expert_parallel ? "--ep" : "--dp-attention");
    if (layout.expert_parallel && config->draft_experts &&
        config->draft_experts < LT_MIN(layout.ranks, config->n_routed_experts))
        return lt_fail(error, -EINVAL, "--ep %d is more than the drafter's %d routed experts", layout.ranks,
                       config->draft_experts);
    if (layout.expert_parallel && config->n_routed_experts < layout.ranks)
        return lt_fail(error, -EINVAL, "--ep %d is more than the model's %d routed experts", layout.ranks,
                       config->n_routed_experts);
    return lt_divides_attention(layout) ? check_heads(config, layout.ranks, error) : 0;
}

/* As evenly as whole units allow. Rank 0 has the most. */
static lt_part cut(int32_t length, int32_t unit, int32_t rank, int32_t ranks) {
    int64_t units = LT_CEIL_DIV((int64_t)length, unit);
    int32_t first = (int32_t)LT_MIN(LT_CEIL_DIV(units * rank, ranks) * unit, length);
    return (lt_part){first, (int32_t)LT_MIN(LT_CEIL_DIV(units * (rank + 1), ranks) * unit, length) - first};
}

/* `narrowest` is the narrowest type of any matrix, and `side` that of the largest scale block. With fewer blocks than
 * ranks, each block goes to several. */
static lt_part cut_width(int32_t width, lt_dtype narrowest, int32_t side, int32_t rank, int32_t ranks) {
    int32_t blocks = LT_CEIL_DIV(width, side);
    if (narrowest < LT_FP8 || blocks <= 0)
        return cut(width, COLUMN_UNIT, rank, ranks);
    if (blocks >= ranks)
        return cut(width, side, rank, ranks);
    int32_t block = rank * blocks / ranks, start = block * side;
    lt_part takers = cut(ranks, 1, block, blocks);
    lt_part part =
        cut(LT_MIN(width - start, side), lt_fp4_group(narrowest), rank - takers.first, LT_MAX(takers.count, 1));
    return (lt_part){start + part.first, part.count};
}

static void divide_attention(lt_shard_spec *share, int32_t rank, int32_t ranks) {
    lt_model_config *c = &share->config;
    c->num_attention_heads /= ranks;
    c->o_groups /= ranks;
    share->all_kv_heads = c->num_key_value_heads;
    if (c->num_key_value_heads) {
        share->kv_heads = (lt_part){rank * c->num_key_value_heads / ranks, LT_MAX(c->num_key_value_heads / ranks, 1)};
        c->num_key_value_heads = share->kv_heads.count;
    }
    share->vocab_rows = ranks > 1 ? LT_ROUND_UP(LT_CEIL_DIV(c->vocab_size, ranks), COLUMN_UNIT) : c->vocab_size;
    int32_t first = LT_MIN(rank * share->vocab_rows, c->vocab_size);
    share->vocab = (lt_part){first, LT_MIN(share->vocab_rows, c->vocab_size - first)};
}

void lt_shard_divide(lt_shard_spec *share, const lt_model_config *config, const lt_tensor *tensors, size_t count) {
    if (share->layout.ranks <= 1)
        share->layout = (lt_layout){.ranks = 1};
    const lt_layout layout = share->layout;
    lt_dtype narrowest = LT_BF16;
    int32_t side = config->scale_block;
    for (size_t i = 0; i < count; i++) {
        narrowest = LT_MAX(narrowest, tensors[i].dtype);
        if (tensors[i].dtype == LT_FP8)
            side = LT_MAX(side, lt_device_scale_block(&tensors[i]));
    }

    int32_t rank = layout.dp_attention ? 0 : share->rank, ranks = layout.dp_attention ? 1 : layout.ranks;
    int32_t width = config->moe_intermediate_size;
    share->config = *config;
    divide_attention(share, rank, ranks);
    share->dense_width = cut_width(config->intermediate_size, narrowest, side, rank, ranks);
    share->shared_width = cut_width(lt_routed_slots_travel(layout) ? config->n_shared_experts * width : width,
                                    narrowest, side, rank, ranks);
    share->expert_width =
        layout.expert_parallel ? (lt_part){0, width} : cut_width(width, narrowest, side, share->rank, layout.ranks);
}

lt_part lt_held_experts(const lt_shard_spec *share, int32_t routed) {
    return share->layout.expert_parallel ? cut(routed, 1, share->rank, share->layout.ranks) : (lt_part){0, routed};
}

static lt_part ffn_part(const lt_shard_spec *share, const lt_tensor *tensor) {
    if (tensor->expert < 0)
        return tensor->expert == LT_SHARED_EXPERTS ? share->shared_width : share->dense_width;
    lt_part held = lt_held_experts(share, tensor->experts);
    return tensor->expert >= held.first && tensor->expert < held.first + held.count ? share->expert_width
                                                                                    : (lt_part){0};
}

lt_part lt_part_of(const lt_shard_spec *share, const lt_tensor *tensor) {
    int32_t length = lt_splits_columns(tensor) ? tensor->cols : tensor->rows;
    bool is_divided = lt_divides_attention(share->layout);
    switch (tensor->split) {
    case LT_ROWS_BY_WIDTH:
    case LT_COLS_BY_WIDTH:
        return ffn_part(share, tensor);
    case LT_ROWS_BY_VOCAB:
        return share->vocab;
    case LT_ROWS_BY_KV_HEAD:
        length /= share->all_kv_heads;
        return (lt_part){share->kv_heads.first * length, share->kv_heads.count * length};
    case LT_ROWS_BY_RANK:
        return cut(length, 1, share->rank, share->layout.ranks);
    case LT_FIRST_RANK:
        return (lt_part){0, share->rank && is_divided ? 0 : length};
    default:
        if (tensor->split == LT_REPLICATE || !is_divided)
            return (lt_part){0, length};
        return cut(length, length / share->layout.ranks, share->rank, share->layout.ranks);
    }
}
