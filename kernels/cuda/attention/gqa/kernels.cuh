// The kernels among which gqa_attention divides a batch's sequences.
#pragma once

#include "kernels/cuda/runtime/context.cuh"
#include "kernels/select/attention.h"

namespace lt {

// The sequences with `fewest_rows` to p.batch.max_sequence_rows query tokens. It may overwrite the others' results.
void portable_gqa_attention(Context &ctx, const lt_gqa_attention_params &p, int fewest_rows);

// The sequences with one query token, as gqa_plan has scheduled them.
void gqa_decode(Context &ctx, const lt_gqa_attention_params &p, const lt_kv_tiling &tiling);

// One sequence.
void gqa_prefill(Context &ctx, const lt_gqa_attention_params &p, const lt_sequence &sequence);

} // namespace lt
