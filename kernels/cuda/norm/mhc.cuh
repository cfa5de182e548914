// The hyper-connections' operations, and what their kernels share.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/context.cuh"
#include "kernels/mhc.h"

namespace lt {

void mhc_start(lt_backend *, const lt_mhc_start_params *);
void mhc_mix(lt_backend *, const lt_mhc_mix_params *);
void mhc_head(lt_backend *, const lt_mhc_head_params *);
void mhc_draft(lt_backend *, const lt_mhc_draft_params *);

size_t mhc_scratch_bytes(const Context &, const lt_op_limits &);

// What a null lt_mhc_state.update stands for.
__device__ __forceinline__ lt_mhc_update plain_update() {
    return {{1, 1, 1, 1}, {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}}};
}

// Eight columns of a row's streams, in BF16.
struct Streams {
    uint4 bits[LT_STREAMS];

    __device__ __forceinline__ Eight operator[](int stream) const { return Eight::from_bf16(bits[stream]); }

    // first + the sum over j of weight(j) * stream j
    template <typename Weight>
    __device__ __forceinline__ Eight mixed(Eight first, Weight weight) const {
#pragma unroll
        for (int j = 0; j < LT_STREAMS; j++) {
            Eight x = (*this)[j];
#pragma unroll
            for (int i = 0; i < 8; i++)
                first.v[i] = fmaf(weight(j), x.v[i], first.v[i]);
        }
        return first;
    }

    // X', as in lt_mhc_state.
    __device__ __forceinline__ Streams updated(const Eight &y, const lt_mhc_update &update) const {
        Streams next;
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            next.bits[k] = mixed(y * update.post[k], [&](int j) { return update.carry[j][k]; }).to_bf16();
        return next;
    }
};

__device__ __forceinline__ float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(-x));
}

} // namespace lt
