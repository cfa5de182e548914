/* The table of operations that a forward pass is written against. ops/ declares their parameters, cpu/ is the
 * reference implementation that specifies them, and cuda/ has the GPU kernels.
 *
 * Operations are queued in order on their back end. They neither allocate nor synchronise, and a failure is reported by
 * the next wait. Parameter structs are read during the call; the pointers in them are device memory. `void *` tensors
 * have the back end's working type ("act": F32 on the CPU, BF16 on a GPU). Strides count elements; the pointers and
 * strides of act tensors are multiples of 8 elements. Rows never influence each other except through attention within
 * a sequence, so a padding row may hold anything, NaN included. */
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/ops/batch.h"
#include "kernels/ops/gemm.h"
#include "kernels/ops/moe.h"
#include "kernels/ops/norm.h"
#include "kernels/ops/quant.h"
#include "kernels/ops/sampling.h"
#include "kernels/ops/speculative.h"

typedef struct lt_backend lt_backend;

/* Defined in expanded.h and mhc.h. */
struct lt_mla_expanded_params;
struct lt_mhc_start_params;
struct lt_mhc_mix_params;
struct lt_mhc_head_params;
struct lt_mhc_draft_params;

/* Defined in v4_attention.h. */
struct lt_v4_plan_params;
struct lt_v4_store_params;
struct lt_v4_attention_params;
struct lt_v4_snapshots_params;

/* Defined in v41_attention.h and engram.h. */
struct lt_v41_compress_params;
struct lt_v41_index_keys_params;
struct lt_v41_index_queries_params;
struct lt_v41_index_scores_params;
struct lt_engram_ngrams_params;
struct lt_engram_gather_params;
struct lt_engram_gate_params;

typedef struct lt_ops {
    void (*begin_step)(lt_backend *, const lt_begin_step_params *);
    void (*cut_batch)(lt_backend *, const lt_cut_batch_params *);
    void (*embed)(lt_backend *, const lt_embed_params *);
    void (*rope_angles)(lt_backend *, const lt_rope_angles_params *);
    void (*add_norm)(lt_backend *, const lt_add_norm_params *);
    void (*norm)(lt_backend *, const lt_norm_params *);
    void (*linear)(lt_backend *, const lt_linear_params *);
    void (*mla_store)(lt_backend *, const lt_mla_store_params *);
    void (*mla_plan)(lt_backend *, const lt_mla_plan_params *);
    void (*mla_attention)(lt_backend *, const lt_mla_attention_params *);
    void (*index_store)(lt_backend *, const lt_index_store_params *);
    void (*index_scores)(lt_backend *, const lt_index_scores_params *);
    void (*index_choose)(lt_backend *, const lt_index_choose_params *);
    void (*gqa_plan)(lt_backend *, const lt_gqa_plan_params *);
    void (*gqa_store)(lt_backend *, const lt_gqa_store_params *);
    void (*gqa_attention)(lt_backend *, const lt_gqa_attention_params *);
    void (*route)(lt_backend *, const lt_route_params *);
    void (*experts)(lt_backend *, const lt_experts_params *);
    void (*sample)(lt_backend *, const lt_sample_params *);
    void (*accept)(lt_backend *, const lt_accept_params *);
    void (*draft_input)(lt_backend *, const lt_draft_input_params *);
    void (*markov_embed)(lt_backend *, const lt_markov_embed_params *);
    void (*share_drafts)(lt_backend *, const lt_share_drafts_params *);
    void (*score)(lt_backend *, const lt_score_params *);
    void (*randomise)(lt_backend *, const lt_randomise_params *);
    void (*quantise)(lt_backend *, const lt_quantise_params *);
    void (*pack_fp4)(lt_backend *, const lt_pack_fp4_params *);
    void (*mhc_start)(lt_backend *, const struct lt_mhc_start_params *);
    void (*mhc_mix)(lt_backend *, const struct lt_mhc_mix_params *);
    void (*mhc_head)(lt_backend *, const struct lt_mhc_head_params *);
    void (*mhc_draft)(lt_backend *, const struct lt_mhc_draft_params *);
    void (*v4_plan)(lt_backend *, const struct lt_v4_plan_params *);
    void (*v4_store)(lt_backend *, const struct lt_v4_store_params *);
    void (*v4_attention)(lt_backend *, const struct lt_v4_attention_params *);
    void (*v4_snapshots)(lt_backend *, const struct lt_v4_snapshots_params *);
    void (*v41_compress)(lt_backend *, const struct lt_v41_compress_params *);
    void (*v41_index_keys)(lt_backend *, const struct lt_v41_index_keys_params *);
    void (*v41_index_queries)(lt_backend *, const struct lt_v41_index_queries_params *);
    void (*v41_index_scores)(lt_backend *, const struct lt_v41_index_scores_params *);
    void (*engram_ngrams)(lt_backend *, const struct lt_engram_ngrams_params *);
    void (*engram_gather)(lt_backend *, const struct lt_engram_gather_params *);
    void (*engram_gate)(lt_backend *, const struct lt_engram_gate_params *);
    void (*engram_await)(lt_backend *); /* later operations wait for every engram_gather so far */

    /* NULL in a back end without it. */
    void (*mla_expanded)(lt_backend *, const struct lt_mla_expanded_params *);
} lt_ops;
