// Device helpers for sm80 and later: PDL, warp reductions, BF16 and FP8 packing, cp.async, ldmatrix and mma.sync.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <type_traits>

#include "kernels/formats.h"

namespace lt {

using bf16 = __nv_bfloat16;

constexpr unsigned kAllLanes = 0xFFFFFFFFu;
constexpr float kLog2e = 1.4426950408889634f;

// Programmatic dependent launch (PDL): lets the next kernel start its prologue.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until all earlier kernels have finished. Their outputs must be read with ordinary loads, never through
// __ldg or a const __restrict__ pointer, which the compiler may move above the wait.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The opening of a kernel that has no prologue.
__device__ __forceinline__ void pdl_trigger_and_wait() {
    pdl_trigger();
    pdl_wait();
}

template <int kWidth = 32>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int step = kWidth / 2; step > 0; step /= 2)
        value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
}

template <int kWidth = 32>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
    for (int step = kWidth / 2; step > 0; step /= 2)
        value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
}

// The sum over this lane and those below it.
__device__ __forceinline__ int warp_prefix_sum(int value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int below = __shfl_up_sync(kAllLanes, value, step);
        value += threadIdx.x % 32 >= step ? below : 0;
    }
    return value;
}

// word << places. kByMultiply forces an IMAD, by a power of two that the compiler cannot fold (blockDim.z must be 1).
// That takes dequantisation's shifts off the ALU pipe, which its masks keep busy. It is faster beside mma.sync and
// slower beside wgmma.
template <bool kByMultiply>
__device__ __forceinline__ uint32_t shifted_left(uint32_t word, int places) {
    if (!kByMultiply || places == 0)
        return word << places;
    uint32_t power;
    asm("shl.b32 %0, %1, %2;" : "=r"(power) : "r"(blockDim.z), "r"(places));
    return word * power;
}

__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// a / b for a from 0 to 2^20, in a fraction of an integer division's instructions.
__device__ __forceinline__ int small_quotient(int a, int b) {
    return (a + 0.5f) * reciprocal(b);
}

__device__ __forceinline__ float raise_to_power_of_two(float value) {
    return __uint_as_float((__float_as_uint(value) + 0x7FFFFF) & 0x7F800000);
}

__device__ __forceinline__ float silu(float x) {
    return x * reciprocal(1 + fast_exp2(-x * kLog2e));
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<uint32_t *>(&pair);
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u)};
}

__device__ __forceinline__ uint32_t pack_fp8(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint32_t pack_fp8(float a, float b, float c, float d) {
    return pack_fp8(a, b) | pack_fp8(c, d) << 16;
}

__device__ __forceinline__ float2 unpack_fp8(uint16_t pair) {
    return __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3)));
}

// Eight consecutive values, the unit of a 16-byte BF16 access.
struct Eight {
    float v[8];

    __device__ __forceinline__ static Eight from_bf16(uint4 bits) {
        float2 a = unpack_bf16(bits.x), b = unpack_bf16(bits.y), c = unpack_bf16(bits.z), d = unpack_bf16(bits.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
    __device__ __forceinline__ static Eight from_fp8(uint2 bits) {
        float2 a = unpack_fp8(bits.x), b = unpack_fp8(bits.x >> 16), c = unpack_fp8(bits.y),
               d = unpack_fp8(bits.y >> 16);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
    __device__ __forceinline__ static Eight load(const bf16 *from) {
        return from_bf16(*reinterpret_cast<const uint4 *>(from));
    }
    __device__ __forceinline__ static Eight load(const float *from) {
        float4 a = reinterpret_cast<const float4 *>(from)[0], b = reinterpret_cast<const float4 *>(from)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    __device__ __forceinline__ uint4 to_bf16() const {
        return {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
    }
    __device__ __forceinline__ uint2 to_fp8() const {
        return {pack_fp8(v[0], v[1], v[2], v[3]), pack_fp8(v[4], v[5], v[6], v[7])};
    }
    __device__ __forceinline__ void store(bf16 *to) const { *reinterpret_cast<uint4 *>(to) = to_bf16(); }
    __device__ __forceinline__ void store(float *to) const {
        reinterpret_cast<float4 *>(to)[0] = {v[0], v[1], v[2], v[3]};
        reinterpret_cast<float4 *>(to)[1] = {v[4], v[5], v[6], v[7]};
    }
    __device__ __forceinline__ Eight &operator+=(const Eight &other) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            v[i] += other.v[i];
        return *this;
    }
    __device__ __forceinline__ Eight operator*(const Eight &other) const {
        Eight result;
#pragma unroll
        for (int i = 0; i < 8; i++)
            result.v[i] = v[i] * other.v[i];
        return result;
    }
    __device__ __forceinline__ Eight operator*(float f) const {
        return *this * Eight{{f, f, f, f, f, f, f, f}};
    }
    __device__ __forceinline__ float dot(const Eight &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum += v[i] * other.v[i];
        return sum;
    }
    __device__ __forceinline__ float largest_magnitude() const {
        float largest = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            largest = fmaxf(largest, fabsf(v[i]));
        return largest;
    }
};

// silu(gate) * up, clamped as lt_matrix.limit says. NaN stays NaN.
__device__ __forceinline__ float swiglu(float gate, float up, float limit) {
    float most = limit > 0 ? limit : INFINITY;
    asm("min.NaN.f32 %0, %0, %2;\nmin.NaN.f32 %1, %1, %2;" : "+f"(gate), "+f"(up) : "f"(most));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-most));
    return silu(gate) * up;
}

__device__ __forceinline__ Eight swiglu(Eight gate, const Eight &up, float limit) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        gate.v[i] = swiglu(gate.v[i], up.v[i], limit);
    return gate;
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns zero, with a dependency on `value` that the compiler cannot remove (blockDim.z must be 1). Mixing it into the
// uses of several ld_relaxed_v4's, with `value` from the last, keeps all those loads in flight together. Otherwise the
// compiler may save registers by waiting for each in turn.
__device__ __forceinline__ float zero_after(float value) {
    return __uint_as_float(__float_as_uint(value) & (blockDim.z - 1));
}

// Makes the compiler compute a value here, ahead of a wait, and keep it in a register.
template <typename T>
__device__ __forceinline__ T hoisted(T value) {
    if constexpr (sizeof(T) == 8)
        asm volatile("" : "+l"(value));
    else if constexpr (std::is_same_v<T, float>)
        asm volatile("" : "+f"(value));
    else
        asm volatile("" : "+r"(value));
    return value;
}

// threadIdx.x, read anew each time, so that the compiler keeps nothing derived from it in scarce registers.
__device__ __forceinline__ unsigned fresh_thread_index() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// Loads that keep their order, and see other blocks' stores.
__device__ __forceinline__ int ld_relaxed(const int *from) {
    int value;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

__device__ __forceinline__ float4 ld_relaxed_v4(const void *from) {
    float4 v;
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

__device__ __forceinline__ void prefetch_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Copies 16 bytes to shared memory asynchronously, or zeroes them if `valid` is false.
__device__ __forceinline__ void cp_async(uint32_t to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

// The same for four bytes.
__device__ __forceinline__ void cp_async_4(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ __forceinline__ void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void ld_shared_v4(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
}

// Loads four 8 x 8 matrices of 16-bit values; each lane gives the shared-memory address of one row.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&to)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&to)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

// sum (16 x 8) += a (16 x 16) b (16 x 8)
__device__ __forceinline__ void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

} // namespace lt
