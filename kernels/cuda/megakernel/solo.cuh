// What the parts of the solo kernel share: the division of the work, shared memory and the mail between blocks.
// solo.cu has the design.
#pragma once

#include "kernels/cuda/attention/mla/layout.cuh"
#include "kernels/cuda/ptx/sm90_tma.cuh"
#include "kernels/solo.h"

namespace lt::solo {

constexpr int kWarps = 16, kWorkers = 32 * kWarps;
constexpr int kHeads = 16, kPlainDim = 128, kValueDim = 128, kEntryDim = kLatentDim + kRopeDim;
constexpr int kMostBlocks = 160, kMostHidden = 4 * kWorkers, kMostInner = 24 * kWorkers, kMostRouted = 64;
constexpr int kMostSums = kWorkers;

// Each word is a float whose lowest byte says which layer wrote it, so that one load brings a value and the news that
// it is there. No box is written again before every block has read it: a writer first needs the whole residual stream,
// to which each block contributes after its reads.
struct Mail {
    uint32_t before_attention[kMostHidden], before_ffn[kMostHidden]; // the residual stream
    uint32_t qkv[kHeads * (kPlainDim + kRopeDim) + kEntryDim], query[kHeads * (kPlainDim + kRopeDim)];
    uint32_t absorbed[kHeads][kEntryDim];
    uint32_t softmax[kHeads][kMostBlocks][4]; // each part's reference, a whole number, and its total
    uint32_t mixed[kHeads][kLatentDim], heads[kHeads * kValueDim];
    uint32_t logits[kMostRouted], inner[2][kMostInner]; // of the shared experts or a dense FFN, and of the routed ones
    uint32_t parts[kMostBlocks][kHeads][kLatentDim];
};

struct Job {
    lt_solo_params p;
    Mail *mail;
    int slice_bits; // two to the power of so many blocks share a head's two absorbed products
};

// A piece of the ring: a page of the cache, or two runs of `pairs` weight rows after two rows of scales for each.
struct alignas(16) Parcel {
    int at, pairs;
    int in_band[2]; // so many of a run's rows take its first row of scales
};

constexpr int kParcels = 32, kQueryStride = kEntryDim + 16, kTokenStride = LT_PAGE_TOKENS + 8;

struct Fixed {
    uint4 x[kMostInner / 8]; // the input of a product, or attention's queries: see x_piece
    float x_scale[kMostInner / LT_SCALE_BLOCK];
    float scores[4][kHeads][kTokenStride];
    bf16 probabilities[kHeads][kTokenStride];
    float sums[kMostSums], squares[kWarps], router_sums[kWarps], rescale[kHeads];
    float logits[kMostRouted], pick_weight[LT_MAX_TOP_K_EXPERTS];
    Parcel parcel[kParcels];
    Barrier landed[kParcels], used[kParcels];
};

constexpr int kRingBytes = ((227 << 10) - sizeof(Fixed)) / 128 * 128;

struct Shared {
    uint8_t ring[kRingBytes];
    Fixed fixed;
};

constexpr int kChunk = 512; // the bytes of a row that a warp takes at a time, whose scales are 16 bytes

#if LT_HOPPER

// An address's top byte names the block within its cluster, and is slow to look up. Here it is 0.
__device__ __forceinline__ Shared &shared_memory() {
    extern __shared__ __align__(128) uint8_t memory[];
    return *static_cast<Shared *>(__cvta_shared_to_generic(shared_address(memory) & 0xFFFFFF));
}

__device__ __forceinline__ Fixed &fixed() {
    return shared_memory().fixed;
}

// threadIdx.x, hidden from the compiler, which would fill the registers with every phase's addresses before the first
// layer.
__device__ __forceinline__ unsigned worker_index() {
    unsigned index = threadIdx.x;
    asm volatile("" : "+r"(index));
    __builtin_assume(index < kWorkers);
    return index;
}

__device__ __forceinline__ void sync_workers() {
    named_barrier_sync(1, kWorkers);
}

__device__ __forceinline__ int count_chunks(int cols) {
    return LT_CEIL_DIV((unsigned)cols, kChunk);
}

// Where 16 bytes of x lie. Lanes that read 32 bytes each then meet no bank conflict.
__device__ __forceinline__ int x_piece(unsigned piece) {
    return piece ^ (piece / 8 % 2);
}

// ---- The division of the work ----

struct Range {
    int first, count;
};

// What stays the same for a block from layer to layer.
struct Duty {
    int head, slice; // no head if it is kHeads or more
    int position, pages, parts;
    // Part i < parts attends over every parts-th page, from the i-th last backwards. The last blocks, which may have no
    // head, take the first parts.
    int part = gridDim.x - 1 - blockIdx.x;
    const int32_t *page; // null for a padding row
    uint32_t from, to;   // the block's share of anything, in units of 2^-31
    Range hidden;

    __device__ explicit Duty(const Job &job)
        : head(blockIdx.x >> job.slice_bits), slice(blockIdx.x - (head << job.slice_bits)) {
        const lt_batch &batch = job.p.batch;
        position = batch.position[0], pages = position / LT_PAGE_TOKENS + 1, parts = min(pages, (int)gridDim.x);
        page = batch.cache_row[0] < 0 ? nullptr : batch.pages + batch.sequence[0].first_page;
        from = LT_CEIL_DIV(uint64_t{blockIdx.x} << 31, gridDim.x),
        to = LT_CEIL_DIV(uint64_t{blockIdx.x + 1} << 31, gridDim.x);
        hidden = rows_of(job.p.layers[0].o);
    }
    __device__ __forceinline__ Range part_of(int total) const {
        int first = __umulhi(2 * total, from);
        return {first, int(__umulhi(2 * total, to)) - first};
    }
    // An even number of them.
    __device__ __forceinline__ Range rows_of(const lt_matrix &weight) const {
        Range pairs = part_of((unsigned)weight.rows / 2);
        return {2 * pairs.first, 2 * pairs.count};
    }
    __device__ __forceinline__ Range slice_of(const Job &job, int rows) const {
        int count = head < kHeads ? rows >> job.slice_bits : 0;
        return {slice * count, count};
    }
};

// The first blocks have one each.
__device__ __forceinline__ const bf16 *router_row(const lt_solo_layer &layer) {
    return static_cast<const bf16 *>(layer.router.data) + blockIdx.x * layer.router.cols;
}

// The experts that need no routing, which a dense FFN counts as, and the others.
struct Experts {
    int sure, routed;

    __device__ Experts(const lt_solo_params &p, const lt_solo_layer &layer)
        : sure(layer.down.count - layer.router.rows), routed(layer.router.rows ? p.route.routing.top_k - sure : 0) {}
};

// ---- Mail ----

__device__ __forceinline__ uint32_t stamped(float value, uint32_t stamp) {
    return __byte_perm(__float_as_uint(value), stamp, 0x3214);
}

__device__ __forceinline__ void post(uint32_t *to, float value, uint32_t stamp) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(stamped(value, stamp)) : "memory");
}

__device__ __forceinline__ void post(uint32_t *to, float4 v, uint32_t stamp) {
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(stamped(v.x, stamp)),
                 "r"(stamped(v.y, stamp)), "r"(stamped(v.z, stamp)), "r"(stamped(v.w, stamp))
                 : "memory");
}

// Four words on their way.
struct Letter {
    uint4 words = {};

    __device__ __forceinline__ void look(const uint32_t *at) {
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(at)
                     : "memory");
    }
    __device__ __forceinline__ bool has(uint32_t stamp) const {
        return (((words.x ^ stamp) | (words.y ^ stamp) | (words.z ^ stamp) | (words.w ^ stamp)) & 0xFF) == 0;
    }
    // The stamp stays in them, far below what BF16 keeps.
    __device__ __forceinline__ float4 values() const {
        return {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z), __uint_as_float(words.w)};
    }
    // After a first look.
    __device__ __forceinline__ float4 await(const uint32_t *at, uint32_t stamp) {
        while (!has(stamp))
            look(at);
        return values();
    }
};

__device__ __forceinline__ float4 receive(const uint32_t *at, uint32_t stamp) {
    Letter letter;
    letter.look(at);
    return letter.await(at, stamp);
}

__device__ __forceinline__ uint2 &four_of_x(unsigned at) {
    return reinterpret_cast<uint2 *>(fixed().x + x_piece(at / 8))[at / 4 % 2];
}

// A warp puts 128 values into x. FP8 widens to F16 in half the time that it takes to BF16, so a product's input is F16
// too, under a power of two that keeps it in range.
__device__ __forceinline__ void put_input(unsigned at, float4 v) {
    float largest = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
    uint32_t exponent = __reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(largest, 0x1p-100f))) & 0x7F800000;
    float up = __uint_as_float((2 * 127 + 14u << 23) - exponent);
    __half2 low = __floats2half2_rn(v.x * up, v.y * up), high = __floats2half2_rn(v.z * up, v.w * up);
    four_of_x(at) = {*reinterpret_cast<uint32_t *>(&low), *reinterpret_cast<uint32_t *>(&high)};
    fixed().x_scale[at / LT_SCALE_BLOCK] = __uint_as_float(exponent - (14 << 23));
}

// All workers take `count` values from the mail, a multiple of 128, and hand them to put(place, four values).
template <int kEach, typename Put>
__device__ __forceinline__ void gather_with(const uint32_t *from, int count, uint32_t stamp, Put put) {
    Letter letter[kEach];
    unsigned first = 4 * worker_index(), rounds = (count + 4 * kWorkers - 1 - first) / (4 * kWorkers);
    for (unsigned missing = (1 << rounds) - 1; missing;) {
#pragma unroll
        for (int i = 0; i < kEach; i++)
            if (missing >> i & 1)
                letter[i].look(from + first + 4 * kWorkers * i);
#pragma unroll
        for (int i = 0; i < kEach; i++)
            missing &= ~(unsigned{letter[i].has(stamp)} << i);
    }
#pragma unroll
    for (unsigned i = 0; i < kEach; i++)
        if (i < rounds)
            put(first + 4 * kWorkers * i, letter[i].values());
    sync_workers();
}

template <int kEach>
__device__ __forceinline__ void gather(const uint32_t *from, int count, uint32_t stamp, int x_start = 0) {
    gather_with<kEach>(from, count, stamp, [=](unsigned at, float4 v) { put_input(x_start + at, v); });
}

// A worker's place in the ring.
struct Reader {
    unsigned turn = 0;

    __device__ __forceinline__ Parcel await() const {
        fixed().landed[turn % kParcels].wait(turn / kParcels);
        return fixed().parcel[turn % kParcels];
    }
    __device__ __forceinline__ void release() { fixed().used[turn++ % kParcels].arrive_warp(); }
};

#endif

} // namespace lt::solo
