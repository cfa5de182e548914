/* The dense FFN, and the GEMMs and norms that every part of a pass uses. */
#include "model/layers/pass.h"

void lt_project(const lt_pass *p, lt_matrix weight, const float *bias, const void *x, int64_t x_stride, void *out) {
    p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                   .weight = weight,
                                                   .bias = bias,
                                                   .x = x,
                                                   .x_stride = x_stride,
                                                   .out = out,
                                                   .out_stride = weight.rows});
}

void lt_project_to_f32(const lt_pass *p, lt_matrix weight, float *out) {
    p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                   .weight = weight,
                                                   .x = p->buffers->normed,
                                                   .x_stride = weight.cols,
                                                   .out = out,
                                                   .out_stride = weight.rows,
                                                   .out_f32 = true});
}

void lt_project_to_residual(lt_pass *p, lt_matrix weight, const float *bias, const void *x) {
    lt_project(p, weight, bias, x, weight.cols, p->buffers->delta);
    p->addends = p->buffers->delta;
    p->addend_count = 1;
}

void lt_add_norm(const lt_pass *p, const float *weight, const int32_t *gather, int32_t rows, const lt_matrix *next) {
    p->ops->add_norm(p->backend, &(lt_add_norm_params){.rows = rows,
                                                       .dim = p->config->hidden_size,
                                                       .residual = p->buffers->residual,
                                                       .addends = p->addends,
                                                       .addend_count = p->addend_count,
                                                       .gather = gather,
                                                       .weight = weight,
                                                       .eps = p->config->rms_norm_eps,
                                                       .out = p->buffers->normed,
                                                       .feeds_fp8_gemm = next && lt_is_block_fp8(next)});
}

void lt_project_gated(const lt_pass *p, lt_matrix gate_up, lt_matrix down) {
    p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                   .weight = gate_up,
                                                   .gated = true,
                                                   .x = p->buffers->normed,
                                                   .x_stride = gate_up.cols,
                                                   .out = p->buffers->inner,
                                                   .out_stride = down.cols});
}
