// The gqa_attention operation: hands each sequence of a batch to the kernel that lt_select_attention names for it.
#include "kernels/cuda/attention/gqa/kernels.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {

void gqa_attention(lt_backend *backend, const lt_gqa_attention_params *p) {
    Context &ctx = context(backend);
    auto select = [&](const lt_sequence &sequence) {
        lt_attention_shape shape = lt_gqa_shape(p->cache, p->heads, p->batch);
        shape.may_expand = sequence.position != LT_FROM_SLOT;
        shape.sequence_rows = sequence.rows, shape.position = sequence.position;
        return lt_select_attention(gpu_of(ctx), shape);
    };
    lt_attention_plan decode = select({.rows = 1, .position = LT_FROM_SLOT});
    bool has_decodes = decode.kernel == LT_ATTENTION_SM90_GQA_DECODE;
    int fewest_paged_rows = has_decodes ? 2 : 1;

    // The paged kernel tells its sequences by their rows alone, so it leaves out all from the shortest that is
    // expanded.
    lt_gqa_attention_params paged = *p;
    const lt_sequence *begin = p->host_sequence, *end = begin ? begin + p->batch.sequences : begin;
    int expanded_rows = INT32_MAX;
    for (const lt_sequence *s = begin; s < end; s++)
        if (s->rows > 1 && select(*s).kernel == LT_ATTENTION_SM90_PREFILL)
            expanded_rows = LT_MIN(expanded_rows, s->rows);
    if (expanded_rows <= p->batch.max_sequence_rows) {
        bool has_single_rows = false;
        paged.batch.max_sequence_rows = 0;
        for (const lt_sequence *s = begin; s < end; s++) {
            has_single_rows |= s->rows == 1;
            if (s->rows < expanded_rows)
                paged.batch.max_sequence_rows = LT_MAX(paged.batch.max_sequence_rows, s->rows);
        }
        has_decodes &= has_single_rows;
    }

    if (paged.batch.max_sequence_rows >= fewest_paged_rows)
        portable_gqa_attention(ctx, paged, fewest_paged_rows);
    if (has_decodes)
        gqa_decode(ctx, *p, decode.tiling);
    for (const lt_sequence *s = begin; s < end; s++)
        if (s->rows >= expanded_rows)
            gqa_prefill(ctx, *p, *s);
}

} // namespace lt
