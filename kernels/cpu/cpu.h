/* What the files of the CPU back end share. Operations run at once, in float32, on the calling thread's OpenMP team. */
#pragma once

#include "kernels/backend.h"

typedef struct lt_cpu {
    lt_backend backend;
    int32_t threads;
    float *workspace; /* holds nothing from one operation to the next */
} lt_cpu;

static inline lt_cpu *lt_cpu_of(lt_backend *backend) {
    return (lt_cpu *)backend;
}

/* Whether a loop is worth waking the other threads for. Work is counted in vectorised multiply-adds. */
static inline bool lt_cpu_worth_threads(int64_t work) {
    return work >= 200000;
}

/* The work of one value in a loop that is not vectorised. */
enum { LT_SCALAR_WORK = 8 };

/* out = weight * x / rms(x); `out` may be `x`. */
void lt_cpu_rms_norm(const float *x, const float *weight, float eps, int32_t dim, float *out);

/* In place. */
void lt_cpu_softmax(float *values, int32_t count);

/* RoPE in place, by one row of lt_rope_angles_params' angles. */
void lt_cpu_rotate(float *x, int32_t dim, bool interleaved, const float *angles);

/* Writes X' of a row to `to`, which may be the row's own streams. */
struct lt_mhc_state;
void lt_cpu_store_streams(const struct lt_mhc_state *state, int64_t row, float *to);

/* The floats of workspace that each file's operations need. */
size_t lt_cpu_linear_workspace(const lt_backend *backend, const lt_op_limits *limits);
size_t lt_cpu_store_workspace(const lt_op_limits *limits);
size_t lt_cpu_sample_workspace(const lt_cpu *cpu, const lt_op_limits *limits);

void lt_cpu_begin_step(lt_backend *backend, const lt_begin_step_params *p);
void lt_cpu_cut_batch(lt_backend *backend, const lt_cut_batch_params *p);
void lt_cpu_embed(lt_backend *backend, const lt_embed_params *p);
void lt_cpu_rope_angles(lt_backend *backend, const lt_rope_angles_params *p);
void lt_cpu_add_norm(lt_backend *backend, const lt_add_norm_params *p);
void lt_cpu_norm(lt_backend *backend, const lt_norm_params *p);
void lt_cpu_mhc_start(lt_backend *backend, const struct lt_mhc_start_params *p);
void lt_cpu_mhc_mix(lt_backend *backend, const struct lt_mhc_mix_params *p);
void lt_cpu_mhc_head(lt_backend *backend, const struct lt_mhc_head_params *p);
void lt_cpu_mhc_draft(lt_backend *backend, const struct lt_mhc_draft_params *p);
void lt_cpu_linear(lt_backend *backend, const lt_linear_params *p);
void lt_cpu_mla_store(lt_backend *backend, const lt_mla_store_params *p);
void lt_cpu_mla_plan(lt_backend *backend, const lt_mla_plan_params *p);
void lt_cpu_mla_attention(lt_backend *backend, const lt_mla_attention_params *p);
void lt_cpu_index_store(lt_backend *backend, const lt_index_store_params *p);
void lt_cpu_index_scores(lt_backend *backend, const lt_index_scores_params *p);
void lt_cpu_index_choose(lt_backend *backend, const lt_index_choose_params *p);
void lt_cpu_gqa_plan(lt_backend *backend, const lt_gqa_plan_params *p);
void lt_cpu_gqa_store(lt_backend *backend, const lt_gqa_store_params *p);
void lt_cpu_gqa_attention(lt_backend *backend, const lt_gqa_attention_params *p);
void lt_cpu_v4_plan(lt_backend *backend, const struct lt_v4_plan_params *p);
void lt_cpu_v4_store(lt_backend *backend, const struct lt_v4_store_params *p);
void lt_cpu_v4_attention(lt_backend *backend, const struct lt_v4_attention_params *p);
void lt_cpu_v4_snapshots(lt_backend *backend, const struct lt_v4_snapshots_params *p);
void lt_cpu_v41_compress(lt_backend *backend, const struct lt_v41_compress_params *p);
void lt_cpu_v41_index_keys(lt_backend *backend, const struct lt_v41_index_keys_params *p);
void lt_cpu_v41_index_queries(lt_backend *backend, const struct lt_v41_index_queries_params *p);
void lt_cpu_v41_index_scores(lt_backend *backend, const struct lt_v41_index_scores_params *p);
void lt_cpu_engram_ngrams(lt_backend *backend, const struct lt_engram_ngrams_params *p);
void lt_cpu_engram_gather(lt_backend *backend, const struct lt_engram_gather_params *p);
void lt_cpu_engram_gate(lt_backend *backend, const struct lt_engram_gate_params *p);
void lt_cpu_engram_await(lt_backend *backend);
void lt_cpu_route(lt_backend *backend, const lt_route_params *p);
void lt_cpu_experts(lt_backend *backend, const lt_experts_params *p);
void lt_cpu_sample(lt_backend *backend, const lt_sample_params *p);
void lt_cpu_accept(lt_backend *backend, const lt_accept_params *p);
void lt_cpu_draft_input(lt_backend *backend, const lt_draft_input_params *p);
void lt_cpu_markov_embed(lt_backend *backend, const lt_markov_embed_params *p);
void lt_cpu_share_drafts(lt_backend *backend, const lt_share_drafts_params *p);
void lt_cpu_score(lt_backend *backend, const lt_score_params *p);
void lt_cpu_randomise(lt_backend *backend, const lt_randomise_params *p);
void lt_cpu_quantise(lt_backend *backend, const lt_quantise_params *p);
void lt_cpu_pack_fp4(lt_backend *backend, const lt_pack_fp4_params *p);
