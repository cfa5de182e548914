// The CUDA operations, and the workspace that each needs.
#pragma once

#include "kernels/cuda/norm/sinkhorn.cuh"
#include "kernels/cuda/norm/split_norm.cuh"
#include "kernels/cuda/runtime/context.cuh"
#include "kernels/select/moe.h"

namespace lt {

void begin_step(lt_backend *, const lt_begin_step_params *);
void cut_batch(lt_backend *, const lt_cut_batch_params *);
void embed(lt_backend *, const lt_embed_params *);
void rope_angles(lt_backend *, const lt_rope_angles_params *);
void add_norm(lt_backend *, const lt_add_norm_params *);
void norm(lt_backend *, const lt_norm_params *);
void linear(lt_backend *, const lt_linear_params *);
void mla_store(lt_backend *, const lt_mla_store_params *);
void mla_plan(lt_backend *, const lt_mla_plan_params *);
void mla_attention(lt_backend *, const lt_mla_attention_params *);
void index_store(lt_backend *, const lt_index_store_params *);
void index_scores(lt_backend *, const lt_index_scores_params *);
void index_choose(lt_backend *, const lt_index_choose_params *);
void gqa_plan(lt_backend *, const lt_gqa_plan_params *);
void gqa_store(lt_backend *, const lt_gqa_store_params *);
void gqa_attention(lt_backend *, const lt_gqa_attention_params *);
void sample(lt_backend *, const lt_sample_params *);
void accept(lt_backend *, const lt_accept_params *);
void draft_input(lt_backend *, const lt_draft_input_params *);
void markov_embed(lt_backend *, const lt_markov_embed_params *);
void share_drafts(lt_backend *, const lt_share_drafts_params *);
void score(lt_backend *, const lt_score_params *);
void randomise(lt_backend *, const lt_randomise_params *);
void quantise(lt_backend *, const lt_quantise_params *);
void pack_fp4(lt_backend *, const lt_pack_fp4_params *);

void mla_expanded(lt_backend *, const lt_mla_expanded_params *);

// On Hopper, up to LT_FUSION_MAX_M rows may come from a norm that is still to be completed.
void route(Context &, const lt_route_params &, const SplitNorm &norm_before = {});
// Only LT_MOE_SM90_FUSED can take Sinkhorn's iterations.
void experts(Context &, const lt_experts_params &, const SinkhornWork & = {});

bool mla_store_fits(const lt_mla_store_params &);
lt_moe_shape moe_shape(const lt_experts_params &);
void portable_mla_attention(Context &, const lt_mla_attention_params &);
void sparse_prefill_mla_attention(Context &, const lt_mla_attention_params &);

size_t mla_plan_bytes(const Context &, const lt_op_limits &);

// The scratch is as large as the largest of these.
size_t linear_scratch_bytes(const Context &, const lt_op_limits &);
size_t route_scratch_bytes(const Context &, const lt_op_limits &);
size_t experts_scratch_bytes(const Context &, const lt_op_limits &);
size_t mla_scratch_bytes(const Context &, const lt_op_limits &);
size_t gqa_scratch_bytes(const Context &, const lt_op_limits &);
size_t portable_attention_scratch_bytes(const Context &, const lt_op_limits &);
size_t sample_scratch_bytes(const Context &, const lt_op_limits &);

} // namespace lt
