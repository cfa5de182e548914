/* What kernel selection knows of a GPU. The functions in this folder are pure and in plain C, so that every build can
 * test them without a GPU. */
#pragma once

#include "kernels/backend.h"

enum { LT_MAX_CLUSTER_BLOCKS = 8 };

typedef struct lt_gpu {
    bool sm90;           /* the sm_90a kernels may run: a Hopper card, without `--kernels portable` */
    bool cublaslt_nvfp4; /* cuBLASLt's NVFP4 GEMM (sm100 and later) has passed its self-test */
    int32_t multiprocessors;
    lt_activations activations; /* the user's choice */
    /* By cluster size, from 2: how many clusters of the split-K GEMM run at once. A cluster must lie within one GPC,
     * and GPCs are uneven, so larger clusters leave more multiprocessors unused. */
    int32_t splitk_clusters[LT_MAX_CLUSTER_BLOCKS + 1];
} lt_gpu;
