/* The operations that a forward pass is written against, implemented in cpu/ (the specification) and cuda/.
 *
 * Operations are queued in order on their back end. They neither allocate nor synchronise, and a failure is reported by
 * the next wait. Parameter structs are read during the call; the pointers in them are device memory. `void *` tensors
 * have the back end's working type ("act": F32 on the CPU, BF16 on a GPU). Strides count elements; the pointers and
 * strides of act tensors are multiples of 8 elements. Rows never influence each other except through attention within
 * a sequence, so a padding row may hold anything, NaN included. */
#pragma once

#include <stdbool.h>

#include "kernels/formats.h"
#include "kernels/sampling.h"

typedef struct lt_backend lt_backend;

/* ---- The ragged batch ---- */

enum { LT_FROM_SLOT = -1, LT_MAX_DRAFTS = 3 };

/* Where a live sequence stands. `accept` advances it on the device, so the next step can be queued before this one's
 * result is known. */
typedef struct lt_slot_state {
    int32_t token[1 + LT_MAX_DRAFTS]; /* the last one sampled, then the drafts that follow it */
    int32_t position;                 /* of token[0] */
} lt_slot_state;

typedef struct lt_sequence {
    int32_t slot;
    int32_t first_row, rows; /* its query tokens; sequences are in row order without gaps; padding has rows == 0 */
    int32_t position;        /* of its first row, or LT_FROM_SLOT until begin_step */
    int32_t first_page;      /* where its page table starts in lt_batch.pages */
} lt_sequence;

/* The three counts size launches and may be padded; everything else is on the device. */
typedef struct lt_batch {
    int32_t rows, sequences, max_sequence_rows;
    lt_sequence *sequence; /* [sequences] */
    const int32_t *pages;
    int32_t *token;     /* [rows]: ids, or LT_FROM_SLOT until begin_step */
    int32_t *position;  /* [rows] */
    int32_t *cache_row; /* [rows]; -1 marks a padding row */
} lt_batch;

/* Resolves LT_FROM_SLOT and fills position and cache_row. Padding rows get token 0 and position 0. */
typedef struct lt_begin_step_params {
    lt_batch batch;
    const lt_slot_state *slots;
    int32_t first_token; /* a sequence that continues from its slot starts with this one of the slot's tokens */
    /* [sequences] or NULL: whether the first row is in a shared page already. Its cache_row is then `spare_row`. */
    const bool *repeats;
    int32_t spare_row;
    int32_t page_tokens; /* 0 for LT_PAGE_TOKENS */
} lt_begin_step_params;

/* ---- Dense steps ---- */

typedef struct lt_embed_params {
    int32_t rows;
    const int32_t *token;
    lt_matrix table; /* BF16 */
    float *out;      /* [rows][table.cols] */
} lt_embed_params;

/* angles[row][i] = factor * (cos, sin)(position[row] * frequency[i]), the product taken in float32. */
typedef struct lt_rope_angles_params {
    int32_t rows, pairs;
    const int32_t *position;
    const float *frequency; /* [pairs] */
    float factor;
    float *angles; /* [rows][pairs][2] */
} lt_rope_angles_params;

/* h = residual[r] + the sum of r's addends;  out[row] = weight * h / rms(h).
 * Without `gather`, r is the row and h is stored back. With it, r is gather[row] and the residual is left alone. */
typedef struct lt_add_norm_params {
    int32_t rows, dim;
    float *residual;     /* [][dim] */
    const void *addends; /* [][addend_count][dim] */
    int32_t addend_count;
    const int32_t *gather;
    const float *weight;
    float eps;
    void *out; /* [rows][dim] */
} lt_add_norm_params;

/* x = weight * x / rms(x) in place. */
typedef struct lt_norm_params {
    int32_t rows, dim;
    void *x;
    int64_t x_stride;
    const float *weight;
    float eps;
} lt_norm_params;

/* For each of weight.count matrices i:  out[row][i] = W_i x[row][i] + bias.
 * A gated matrix holds gate rows and then as many up rows (in FP8, a multiple of 128 each), and gives
 * silu(gate x) * (up x), half as wide, under the matrix's `limit`. */
typedef struct lt_linear_params {
    int32_t rows;
    lt_matrix weight;
    const float *bias; /* [weight.rows] or NULL; only for one ungated matrix */
    bool gated;
    const void *x;
    int64_t x_stride, x_matrix_stride;
    void *out;
    int64_t out_stride, out_matrix_stride;
    bool out_f32; /* F32 instead of act, with any stride; only for one ungated matrix */
} lt_linear_params;

/* ---- Attention. A query at position t sees positions 0 to t of its own sequence, all read from the cache. ---- */

/* Normalises the latent, rotates the key, rounds both to the cache's type and stores them; rotates the queries in
 * place. Padding rows store nothing. */
typedef struct lt_mla_store_params {
    lt_batch batch;
    lt_mla_cache cache;
    const void *kv; /* [rows][latent_dim + rope_dim] */
    int64_t kv_stride;
    const float *norm_weight;
    float eps;
    const float *angles;
    bool interleaved; /* pairs are (2i, 2i + 1), or else (i, i + rope_dim / 2) */
    int32_t heads;
    void *q_rope; /* [rows][heads][rope_dim] */
    int64_t q_stride, q_head_stride;
} lt_mla_store_params;

/* What sparse attention sees. A row at a position below top_k sees all of its past, and its list is neither written
 * nor read. A later row sees only the cache rows in its list. */
typedef struct lt_sparse_indices {
    int32_t top_k;      /* 0 for dense attention */
    int32_t *cache_row; /* [rows][top_k] */
} lt_sparse_indices;

/* Shares out a step's latent attention among the multiprocessors. One plan serves every layer of the step.
 * Where mla_is_tuned, it leaves out any sequence with more than max_sequence_rows, for mla_expanded to take. */
typedef struct lt_mla_plan_params {
    lt_batch batch;
    lt_mla_cache cache; /* any layer's */
    int32_t heads;
    int32_t top_k; /* as in lt_sparse_indices */
} lt_mla_plan_params;

/* Absorbed form: scores are scale * (q_latent . latent + q_rope . rotated key), and the values are the latents.
 * Padding rows of `out` are unspecified. */
typedef struct lt_mla_attention_params {
    lt_batch batch;
    lt_mla_cache cache;
    int32_t heads;
    float scale;
    const void *q_latent;            /* [rows][heads][latent_dim] */
    const void *q_rope;              /* [rows][heads][rope_dim] */
    int64_t q_stride, q_head_stride; /* of q_rope */
    void *out;                       /* [rows][heads][latent_dim] */
    lt_sparse_indices choice;
} lt_mla_attention_params;

/* Normalises each head of q and k if weights are given, rotates them (half-split, whole head), leaves q in place and
 * stores k and v. Padding rows store nothing. */
typedef struct lt_gqa_store_params {
    lt_batch batch;
    lt_gqa_cache cache;
    int32_t heads;
    void *q;           /* [rows][heads][head_dim] */
    const void *k, *v; /* [rows][kv_heads][head_dim] */
    int64_t stride;    /* between rows, for all three */
    const float *q_norm_weight, *k_norm_weight;
    float eps;
    const float *angles;
} lt_gqa_store_params;

typedef struct lt_gqa_attention_params {
    lt_batch batch;
    lt_gqa_cache cache;
    int32_t heads;
    float scale;
    const void *q;
    int64_t q_stride;
    void *out; /* [rows][heads][head_dim]; padding rows are unspecified */
} lt_gqa_attention_params;

/* ---- The indexer, which makes an lt_sparse_indices. Its operations come after the step's mla_plan. ---- */

typedef struct lt_indexer {
    lt_index_cache cache;
    int32_t heads, top_k;
    void *queries; /* [rows][lt_index_query_bytes]; a head's scale includes its weight */
} lt_indexer;

/* Takes the key through a LayerNorm. Then, for it and for each query: rotates the first rope_dim values, applies the
 * orthonormal Walsh-Hadamard matrix and rounds to the cache's type, in FP8 under lt_fp8_scale raised to a power of two.
 * Weights are divided by sqrt(heads * dim). Padding rows store nothing, and rows below top_k no queries. */
typedef struct lt_index_store_params {
    lt_batch batch;
    lt_indexer indexer;
    const void *key;   /* [rows][dim] */
    const void *query; /* [rows][heads][dim] */
    int64_t key_stride, query_stride;
    const float *head_weight; /* [rows][heads] */
    const float *norm_weight, *norm_bias;
    float eps;
    const float *angles;
    int32_t rope_dim; /* a multiple of 16 */
    bool interleaved; /* as in lt_mla_store_params */
} lt_index_store_params;

/* Scores for a run of the batch's rows, so that a long prefill can go through a buffer of bounded size. */
typedef struct lt_index_window {
    int32_t first_row, rows;
    float *scores;  /* [rows][stride] */
    int32_t stride; /* a multiple of LT_PAGE_TOKENS, enough for the keys of the longest sequence */
    /* 0 for a key per token. In V4 it is 4: a row sees (position + 1) / 4 keys, a page holds 32, and rows that see at
     * most top_k have no scores and no list. Below, "position" then means the number of a key. */
    int32_t ratio;
} lt_index_window;

/* scores[row][t] = the sum over heads of weight * max(0, query . key t), for t up to the row's position. Other entries,
 * and all those of rows below top_k, are unspecified. */
typedef struct lt_index_scores_params {
    lt_batch batch;
    lt_indexer indexer;
    lt_index_window window;
} lt_index_scores_params;

/* Lists the top_k positions with the highest scores, exactly, by rising position. Ties go to the lower position, and
 * the two zeros tie. A row with NaN still lists distinct positions. */
typedef struct lt_index_choose_params {
    lt_batch batch;
    lt_index_window window;
    lt_sparse_indices choice;
} lt_index_choose_params;

/* ---- Experts. Shared experts follow the routed ones, and every token picks them with weight 1. ---- */

enum { LT_MAX_EXPERTS = 512, LT_MAX_TOP_K_EXPERTS = 32, LT_MAX_EXPERT_GROUPS = 32 };

/* Row r's j-th choice is pick r * picks + j. */
typedef struct lt_routing {
    int32_t experts, picks; /* shared ones included in both */
    int32_t *expert;        /* [rows][picks]: routed ones by falling key, then the shared; -1 in padding rows */
    float *weight;          /* [rows][picks]; 0 in padding rows */
    int32_t *count;         /* [experts] */
    int32_t *members;       /* [experts][rows]: the first count[e] entries are e's picks, in no fixed order */
    int32_t shared;         /* a hint for `experts`: so many at the end are sure to be picked */
    int32_t spread;         /* another: if not 0, all but one pick in so many are other ranks', and have expert -1 */
} lt_routing;

/* Scores are the softmax or the sigmoid of router x, taken in float32. Keys are the scores plus the bias, and ties go
 * to the lower index. With groups > 1 only the best `top_groups` compete, ranked by the sum of their two best keys if
 * there is a bias and by their best key otherwise. A row of NaN still picks distinct experts. */
typedef struct lt_route_params {
    int32_t rows;
    const int32_t *cache_row; /* tells the padding rows, which pick nothing */
    const void *x;            /* [rows][router.cols] */
    lt_matrix router;         /* BF16, one row per routed expert */
    const float *bias;        /* [router.rows] or NULL */
    bool sigmoid, normalise;
    int32_t groups, top_groups;
    float scale; /* applied after normalising */
    lt_routing routing;

    bool sqrt_softplus; /* scores are sqrt(ln(1 + e^z)) instead */
    /* With a table, a row's routed experts are table[token[row]], in that order, and the scores only weigh them. Its
     * entries are below router.rows. An expert that a row names again keeps the sum of the weights in its first place,
     * and each later place goes to the lowest expert that the row does not use yet, with weight 0. */
    const int32_t *table; /* [vocab][routed picks] or NULL */
    const int32_t *token;
} lt_route_params;

/* out[pick] = weight[pick] * down_e (silu(gate_e x) * up_e x). Picks of padding rows are unspecified. */
typedef struct lt_experts_params {
    int32_t rows;
    const void *x; /* [rows][gate_up.cols] */
    lt_routing routing;
    lt_matrix gate_up, down; /* of one dtype; gate_up is gated as in lt_linear_params */
    void *out;               /* [rows][picks][down.rows], to be summed by add_norm */
    /* The routing's last experts, if they have another type or width than the rest. Otherwise their count is 0. */
    lt_matrix shared_gate_up, shared_down;
} lt_experts_params;

/* The call for just the first pair of matrices, or just the shared pair. */
LT_INLINE lt_experts_params lt_some_experts(lt_experts_params p, bool shared) {
    if (shared) {
        p.routing.count += p.down.count;
        p.routing.members += (size_t)p.down.count * p.rows;
        p.gate_up = p.shared_gate_up;
        p.down = p.shared_down;
    } else if (p.shared_down.count) {
        p.routing.shared = 0;
    }
    p.routing.experts = p.down.count;
    p.shared_gate_up.count = p.shared_down.count = 0;
    return p;
}

/* The masked grouped product, on rows that are already sorted by expert:  out[e][i] = W_e x[e][i]  for i < count[e],
 * gated as in lt_linear_params. Later rows are neither read nor written, and an empty expert's weights are not read.
 * To round x, the limits must cover one expert's rows as for `linear`, and in FP8 all of x as rows by hidden_dim. */
typedef struct lt_grouped_params {
    int32_t max_rows;
    const int32_t *count; /* [weight.count] */
    lt_matrix weight;
    bool gated;
    const void *x; /* [weight.count][max_rows][weight.cols] */
    void *out;     /* [weight.count][max_rows][weight.rows, or half of it] */
} lt_grouped_params;

/* ---- Logits ---- */

typedef struct lt_sample_row {
    int32_t slot;     /* -1 for padding, which changes nothing */
    int32_t position; /* of the new token; LT_FROM_SLOT if it follows the slot's token and `drafts` drafts */
    int32_t drafts;   /* so many of the slot's drafts come before it, and count as generated */
    lt_sampling sampling;
    int32_t mask; /* 1 + the index of its token mask; 0 for none */
} lt_sample_row;

enum { LT_SEEN_IN_PROMPT = 0x8000, LT_SEEN_COUNT_MASK = 0x7FFF };

LT_INLINE uint16_t lt_seen_again(uint16_t seen) {
    return (uint16_t)(seen + ((seen & LT_SEEN_COUNT_MASK) != LT_SEEN_COUNT_MASK));
}

/* Draws a token for each row, as sampling.h describes. */
typedef struct lt_sample_params {
    int32_t rows, vocab;
    const float *logits; /* [rows][vocab] */
    const lt_sample_row *row;
    lt_slot_state *slots;
    const uint16_t *seen;  /* [slots][vocab]: LT_SEEN_IN_PROMPT | times generated; read only by rows with penalties */
    const float *bias;     /* [slots][vocab]; read only by rows with has_bias */
    lt_sampled *out;       /* [rows]; with NULL and no top_logprobs, each token becomes its slot's next draft instead */
    const uint32_t *masks; /* [][lt_mask_words(vocab)] */
} lt_sample_params;

typedef struct lt_score_params {
    int32_t rows, vocab;
    const float *logits;   /* [rows][vocab] */
    const int32_t *target; /* [rows] */
    lt_scored *out;        /* [rows] */
} lt_score_params;

/* ---- Accepting and drafting ---- */

/* A sequence that samples. Its last 1 + drafts rows have a sample each, and the last `drafts` hold its slot's drafts.
 */
typedef struct lt_check {
    int32_t sequence; /* index into the batch; -1 for padding */
    int32_t first_sample, drafts;
    int32_t draft_row; /* the row of the drafter's batch that takes the first sample */
    bool has_penalties;
} lt_check;

/* Accepts drafts for as long as each equals the token sampled for its position. The sample after them goes into the
 * slot, with its position. With penalties, that sample and the accepted drafts are counted in `seen`. */
typedef struct lt_accept_params {
    int32_t checks, vocab;
    const lt_check *check;
    const lt_sequence *sequence;
    const lt_sampled *sampled;
    lt_slot_state *slots;
    uint16_t *seen;
    int32_t *accepted; /* [checks] */

    /* The drafter's batch, which runs one position ahead, or NULL. It gets the samples as tokens, and positions in
     * place of LT_FROM_SLOT. */
    lt_sequence *draft_sequence;
    int32_t *draft_token;
    int32_t *last_row; /* [checks]: its row with the slot's new token; 0 for padding */
} lt_accept_params;

/* out[row] = the RMS norm of table[token[row]], then that of hidden[source[row]]; zeros if the source is -1. It also
 * clears the rows of the residual. */
typedef struct lt_draft_input_params {
    int32_t rows;
    const int32_t *token;
    const int32_t *source; /* NULL for the same row */
    lt_matrix table;       /* BF16 */
    const void *hidden;    /* [][table.cols] */
    const float *embedding_norm, *hidden_norm;
    float eps;
    void *out;       /* [rows][2 * table.cols] */
    float *residual; /* [rows][table.cols] */
} lt_draft_input_params;

/* ---- Making weights ---- */

/* Fills a matrix, and its scales, with seeded values of mean 0 and the given standard deviation. */
typedef struct lt_randomise_params {
    lt_matrix matrix;
    uint64_t seed;
    float deviation;
} lt_randomise_params;

/* Rounds BF16 matrices to block FP8 of the same shape, each block with lt_fp8_scale of its largest magnitude, or to
 * NVFP4 under the global scales that `to` already holds. */
typedef struct lt_quantise_params {
    lt_matrix from, to;
} lt_quantise_params;

/* Takes NVFP4 or MXFP4 rows as checkpoints store them into matrix `index` of `to`, from the start of a band on, and
 * zeroes what is left of the bands that they reach. The caller writes NVFP4's global scales. */
typedef struct lt_pack_fp4_params {
    int32_t rows, cols;
    const uint8_t *values;              /* [rows][cols / 2], the even column in the low nibble */
    const uint8_t *scales;              /* [rows][cols / lt_fp4_group] */
    int64_t value_stride, scale_stride; /* in bytes, multiples of 8 and of 1 */
    lt_matrix to;
    int32_t index, first_band;
} lt_pack_fp4_params;

/* Defined in hyper.h. */
struct lt_mla_expanded_params;
struct lt_solo_params;
struct lt_mhc_start_params;
struct lt_mhc_mix_params;
struct lt_mhc_head_params;
struct lt_mhc_draft_params;

/* Defined in v4_attention.h. */
struct lt_v4_plan_params;
struct lt_v4_store_params;
struct lt_v4_attention_params;
struct lt_v4_snapshots_params;

typedef struct lt_ops {
    void (*begin_step)(lt_backend *, const lt_begin_step_params *);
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
    void (*gqa_store)(lt_backend *, const lt_gqa_store_params *);
    void (*gqa_attention)(lt_backend *, const lt_gqa_attention_params *);
    void (*route)(lt_backend *, const lt_route_params *);
    void (*experts)(lt_backend *, const lt_experts_params *);
    void (*grouped)(lt_backend *, const lt_grouped_params *);
    void (*sample)(lt_backend *, const lt_sample_params *);
    void (*accept)(lt_backend *, const lt_accept_params *);
    void (*draft_input)(lt_backend *, const lt_draft_input_params *);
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

    /* Shortcuts, which are NULL in a back end without them. The second queues nothing and returns false for a model
     * that it does not suit. */
    void (*mla_expanded)(lt_backend *, const struct lt_mla_expanded_params *);
    bool (*solo)(lt_backend *, const struct lt_solo_params *);
} lt_ops;
