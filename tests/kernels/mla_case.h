/* What the tests of latent attention share: a paged cache with its queries, and attention over it. */
#pragma once

#include "tests/kernels/batch.h"

enum { MAX_HEADS = 128, MAX_LATENT = 512, MAX_ROPE = 64, NOPE_DIM = 128 };

/* The shift of the scores rides on the first rotated value, which is never rounded to FP8. */
enum { SHIFT_QUERY = 8 };

typedef struct kt_mla_shape {
    lt_dtype dtype;
    int32_t latent_dim, rope_dim, heads;
    /* If not 0, FP8 latents are positive and about so large, so that the weight of every token shows in the result. */
    float latent_size;
} kt_mla_shape;

/* As in a model, each head's rotated query follows its other part. */
typedef struct kt_mla_case {
    kt_mla_shape s;
    kt_batch batch;
    lt_mla_cache cache;
    int64_t head_stride, q_stride, kv_stride;
    float scale;
    bool interleaved;
    kt_buffer *pages, *q, *q_latent, *out, *kv, *norm_weight, *angles;
    int32_t top_k;
    kt_buffer *chosen;
    bool round_scales; /* to powers of two */
} kt_mla_case;

/* `make` is kt_input or kt_output, for the pages and the queries. */
kt_mla_case kt_mla_make(kt_mla_shape s, const kt_batch_shape *batch, kt_buffer *(*make)(size_t, size_t));
lt_mla_cache kt_mla_cache(const kt_mla_case *c);
bool kt_mla_is_tuned(const kt_mla_case *c, const lt_backend *backend);

/* Where a head's rotated query starts in `q`. */
size_t kt_mla_query_at(const kt_mla_case *c, int32_t row, int32_t head);

/* A token's values are numbered through the latent and on through the rotated key. Places are bytes into the pages. */
lt_dtype kt_mla_dtype(const kt_mla_case *c, int32_t i);
size_t kt_mla_value_at(const kt_mla_case *c, int32_t cache_row, int32_t i);
size_t kt_mla_scale_at(const kt_mla_case *c, int32_t cache_row);

/* Reads `count` values from `first` on; both are multiples of 4, and so many always lie together. */
void kt_mla_read(const kt_mla_case *c, const char *pages, int32_t cache_row, int32_t first, int32_t count,
                 float *values);

/* Draws each row's list and fills only the tokens that some row sees, so that reading any other gives NaN. */
void kt_mla_fill(const kt_mla_case *c, const lt_sequence *q);

/* Queues the plan and the attention of the case that `context` points to. */
void kt_mla_queue(const void *context, lt_backend *backend);

/* A whole case of attention: over `top_k` chosen rows, or with 0 over all. */
void kt_mla_attend(kt_mla_shape s, int32_t top_k, const kt_batch_shape *batch);
