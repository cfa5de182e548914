/* Divides a device's memory among the weights, the work buffers and the KV pool, before anything is allocated. */
#pragma once

#include "model/arch/arch.h"
#include "model/layers/forward.h"

enum { LT_GPU_SLOTS = 256 }; /* by default */
enum { LT_MAX_BATCH = 4096, LT_MAX_PREFILL_CHUNK = 65536 };

/* On a GPU: the most that the work buffers take by default. Under data-parallel attention they hold all ranks' rows. */
static inline uint64_t lt_gpu_work_bytes(const lt_model_config *config, lt_layout layout) {
    return ((uint64_t)(layout.dp_attention ? 3584 : 1945) << 20) + config->arch->extra_work_bytes;
}

/* What is left to the driver, graphs and cuBLASLt, and to NCCL for what it allocates after its start. */
static inline uint64_t lt_gpu_reserve_bytes(lt_layout layout) {
    return (uint64_t)(layout.ranks > 1 ? 2 : 1) << 30;
}

/* Given the model's back end, config and weight shapes, settles its limits, the pool's size and every size in `info`.
 * They are the same on every rank. A model that does not fit gets -ENOMEM and the figures. */
int lt_budget(lt_model *model, const lt_runner_options *options, lt_runner_info *info, lt_error *error);

/* What the back end must be ready for. */
lt_op_limits lt_backend_limits(const lt_model *model);

/* The parts of the work memory that the forward pass does not see. */
typedef struct lt_work_extras {
    void *workspace;
    void *step_input, *step_output;
    size_t bytes, exchanged_bytes; /* of the two allocations */
} lt_work_extras;

/* Lays out model->buffers and the extras in `memory`, or with NULL only measures them. The sublayers' input and output
 * lie apart, in `exchanged_memory`, whose layout is the same on every rank. */
lt_work_extras lt_work_lay_out(lt_model *model, const lt_runner_info *info, void *memory, void *exchanged_memory);
