// PTX wrappers for sm90's wgmma. Only code under LT_HOPPER may call them.
#pragma once

#include "kernels/cuda/ptx/sm90_tma.cuh"

namespace lt {

// A wgmma operand in shared memory: 128-byte rows, swizzled as in lt_plane_offset, from a 1024-byte boundary.
struct SmemDescriptor {
    uint32_t low;

    __device__ __forceinline__ explicit SmemDescriptor(const void *tile) : low(shared_address(tile) >> 4 | 1 << 16) {}
    __device__ __forceinline__ uint64_t at(int bytes) const {
        constexpr uint64_t kSwizzle128 = 1ull << 62, kGroupStride = uint64_t{1024 >> 4} << 32;
        return kSwizzle128 | kGroupStride | (low + (bytes >> 4));
    }
};

__device__ __forceinline__ void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of accumulator registers across wgmma_wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&sum)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i++)
        asm volatile("" : "+f"(sum[i])::"memory");
}

// An asm statement numbers its operands, so each N lists its accumulators and the six operand numbers after them.
// clang-format off
#define LT_SUM8(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
                   "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define LT_SUMS_8 "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
#define LT_SUMS_16 LT_SUM8(0)
#define LT_SUMS_32 LT_SUMS_16, LT_SUM8(8)
#define LT_SUMS_64 LT_SUMS_32, LT_SUM8(16), LT_SUM8(24)
#define LT_SUMS_96 LT_SUMS_64, LT_SUM8(32), LT_SUM8(40)
#define LT_SUMS_128 LT_SUMS_96, LT_SUM8(48), LT_SUM8(56)
#define LT_SUMS_256 LT_SUMS_128, LT_SUM8(64), LT_SUM8(72), LT_SUM8(80), LT_SUM8(88), \
                    LT_SUM8(96), LT_SUM8(104), LT_SUM8(112), LT_SUM8(120)
#define LT_REGS_8 "%0, %1, %2, %3"
#define LT_REGS_16 LT_REGS_8 ", %4, %5, %6, %7"
#define LT_REGS_32 LT_REGS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LT_REGS_64 LT_REGS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LT_REGS_96 LT_REGS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define LT_REGS_128 LT_REGS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LT_REGS_256 LT_REGS_128 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define LT_AFTER_8(form, ...) form(__VA_ARGS__, "%4", "%5", "%6", "%7", "%8", "%9")
#define LT_AFTER_16(form, ...) form(__VA_ARGS__, "%8", "%9", "%10", "%11", "%12", "%13")
#define LT_AFTER_32(form, ...) form(__VA_ARGS__, "%16", "%17", "%18", "%19", "%20", "%21")
#define LT_AFTER_64(form, ...) form(__VA_ARGS__, "%32", "%33", "%34", "%35", "%36", "%37")
#define LT_AFTER_96(form, ...) form(__VA_ARGS__, "%48", "%49", "%50", "%51", "%52", "%53")
#define LT_AFTER_128(form, ...) form(__VA_ARGS__, "%64", "%65", "%66", "%67", "%68", "%69")
#define LT_AFTER_256(form, ...) form(__VA_ARGS__, "%128", "%129", "%130", "%131", "%132", "%133")

#define LT_WGMMA(n, types, operands, add, flags) \
    "{\n.reg .pred p;\nsetp.ne.b32 p, " add ", 0;\nwgmma.mma_async.sync.aligned.m64n" #n types \
    " {" LT_REGS_##n "}, " operands ", p, 1, 1" flags ";\n}"

#define LT_FROM_SHARED(name, n, types, flags, at_a, at_b, at_add, ...) \
    __device__ __forceinline__ void name(float (&sum)[n / 2], uint64_t a, uint64_t b, bool add) { \
        asm volatile(LT_WGMMA(n, types, at_a ", " at_b, at_add, flags) : LT_SUMS_##n : "l"(a), "l"(b), "r"(int{add})); \
    }

#define LT_FROM_REGISTERS(name, n, types, flags, a0, a1, a2, a3, at_b, at_add) \
    __device__ __forceinline__ void name(float (&sum)[n / 2], const uint32_t (&a)[4], uint64_t b, bool add) { \
        asm volatile(LT_WGMMA(n, types, "{" a0 ", " a1 ", " a2 ", " a3 "}, " at_b, at_add, flags) \
                     : LT_SUMS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add})); \
    }

#define LT_DEFINE_WGMMA(name, form, n, types, flags) LT_AFTER_##n(form, name, n, types, flags)

// Each is sum (64 x n) = a (64 x 32 bytes) b^T (n x 32 bytes), plus the old sum if `add`. For 16-bit types, a flag says
// of each operand in shared memory that it is not transposed.
LT_DEFINE_WGMMA(wgmma_e4m3, LT_FROM_SHARED, 64, "k32.f32.e4m3.e4m3", "")
LT_DEFINE_WGMMA(wgmma_e4m3, LT_FROM_SHARED, 128, "k32.f32.e4m3.e4m3", "")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_SHARED, 64, "k16.f32.bf16.bf16", ", 0, 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_SHARED, 128, "k16.f32.bf16.bf16", ", 0, 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_SHARED, 256, "k16.f32.bf16.bf16", ", 0, 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_REGISTERS, 8, "k16.f32.bf16.bf16", ", 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_REGISTERS, 16, "k16.f32.bf16.bf16", ", 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_REGISTERS, 32, "k16.f32.bf16.bf16", ", 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_REGISTERS, 64, "k16.f32.bf16.bf16", ", 0")
LT_DEFINE_WGMMA(wgmma_bf16, LT_FROM_REGISTERS, 128, "k16.f32.bf16.bf16", ", 0")
LT_DEFINE_WGMMA(wgmma_f16, LT_FROM_REGISTERS, 16, "k16.f32.f16.f16", ", 0")
LT_DEFINE_WGMMA(wgmma_f16, LT_FROM_REGISTERS, 32, "k16.f32.f16.f16", ", 0")
LT_DEFINE_WGMMA(wgmma_f16, LT_FROM_REGISTERS, 64, "k16.f32.f16.f16", ", 0")
LT_DEFINE_WGMMA(wgmma_e5m2, LT_FROM_REGISTERS, 32, "k32.f32.e5m2.e4m3", "")
LT_DEFINE_WGMMA(wgmma_e5m2, LT_FROM_REGISTERS, 64, "k32.f32.e5m2.e4m3", "")
LT_DEFINE_WGMMA(wgmma_e5m2, LT_FROM_REGISTERS, 96, "k32.f32.e5m2.e4m3", "")
LT_DEFINE_WGMMA(wgmma_e5m2, LT_FROM_REGISTERS, 128, "k32.f32.e5m2.e4m3", "")
// clang-format on

} // namespace lt
