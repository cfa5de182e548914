// The solo kernel's attention: a block takes all 16 heads over some of the pages, and others merge the parts.
#pragma once

#include "kernels/cuda/attention/mla/store.cuh"
#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/megakernel/solo.cuh"

#if LT_HOPPER

namespace lt::solo {

// The first part stores the new token, in the cache and in its copy of the last page, which was fetched without it.
__device__ __forceinline__ void store_token(const Job &job, const Duty &duty, const lt_solo_layer &layer, Reader reader,
                                            uint32_t stamp) {
    auto kv = reinterpret_cast<bf16 *>(fixed().probabilities);
    if (threadIdx.x < kEntryDim / 4) {
        float4 v = receive(job.mail->qkv + job.p.key_row + 4 * threadIdx.x, stamp);
        reinterpret_cast<uint2 *>(kv)[threadIdx.x] = {pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)};
    }
    sync_workers();
    if (threadIdx.x / 32 < kWarps - 1)
        return;
    MlaEntry entry({layer.cache.pages, LT_FP8, kLatentDim, kRopeDim}, layer.k_norm);
    entry.compute(kv, job.p.latent_eps, job.p.interleaved, job.p.angles);
    entry.write(shared_memory().ring + reader.await().at, duty.position % LT_PAGE_TOKENS);
    fence_proxy_async(); // the copy engine writes here next
    entry.store(job.p.batch.cache_row[0]);
}

// A warp scores a quarter of the channels for 16 tokens, takes one head's softmax, and sums 32 channels of the values.
class Attention {
  public:
    // The queries are in x, as BF16.
    __device__ __forceinline__ Attention() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int first = (g + 8 * r) * kQueryStride / 8;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint4 v = fixed().x[x_piece(first + 16 * quarter + 4 * quad + i)];
                query[2 * i][r] = v.x, query[2 * i][r + 2] = v.y, query[2 * i + 1][r] = v.z,
                          query[2 * i + 1][r + 2] = v.w;
            }
            uint2 v = reinterpret_cast<uint2 *>(fixed().x +
                                                x_piece(first + kLatentDim / 8 + 2 * quarter + quad / 2))[quad % 2];
            query[8][r] = v.x, query[8][r + 2] = v.y;
        }
    }

    // Only the page's first `tokens` count. The others may hold anything, which widens to a finite number.
    __device__ __forceinline__ void add_page(const uint8_t *page, int tokens, float to_log2) {
        score(page);
        sync_workers();
        weigh(page, tokens, to_log2);
        sync_workers();
        sum_values(page);
    }

    __device__ __forceinline__ void post_part(Mail &mail, int part, uint32_t stamp) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const auto &s = sum[i / 2];
            int r = i % 2 * 2;
            post(&mail.parts[part][g + 4 * r][32 * warp + i / 2 * 16 + 4 * quad],
                 {s[0][r], s[1][r], s[0][r + 1], s[1][r + 1]}, stamp);
        }
        float whole = warp_sum(total) * (kLift / kFp8Factor);
        if (lane == 0)
            post(mail.softmax[warp][part], {reference, whole, 0, 0}, stamp);
    }

  private:
    static constexpr float kLift = 0x1p60f; // keeps the sums of widened values far from underflow

    unsigned thread = worker_index(), lane = thread % 32, warp = thread / 32, g = lane / 4, quad = lane % 4,
             quarter = warp % 4;
    uint32_t query[9][4];
    float reference = -1e30f, total = 0; // the reference is a whole number, which the mail keeps exact
    float sum[2][2][4] = {};             // by 16 channels, and by even and odd channels

    __device__ __forceinline__ void score(const uint8_t *page) const {
#pragma unroll
        for (int n = 0; n < 2; n++) {
            int first = warp / 4 * 16 + 8 * n;
            float latent[2][4] = {}, rotated[4] = {};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint4 v = *reinterpret_cast<const uint4 *>(page + quarter * LT_TILE_BYTES +
                                                           lt_plane_offset(first + g, (2 * quad + i) * 16));
                uint32_t word[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
                for (int k = 0; k < 4; k++)
                    mma_bf16(latent[i], query[4 * i + k], dequant_fp8<0>(word[k]), dequant_fp8<1>(word[k]));
            }
            uint2 key = *reinterpret_cast<const uint2 *>(page + kMlaRopeOffset +
                                                         lt_plane_offset(first + g, 32 * quarter + 8 * quad));
            mma_bf16(rotated, query[8], key.x, key.y);
#pragma unroll
            for (int i = 0; i < 4; i++)
                rotated[i] += (latent[0][i] + latent[1][i]) * kFp8Factor;
#pragma unroll
            for (int r = 0; r < 2; r++)
                *reinterpret_cast<float2 *>(&fixed().scores[quarter][g + 8 * r][first + 2 * quad]) = {
                    rotated[2 * r], rotated[2 * r + 1]};
        }
    }

    __device__ __forceinline__ void weigh(const uint8_t *page, int tokens, float to_log2) {
        float2 scale = reinterpret_cast<const float2 *>(page + kMlaScaleOffset)[lane], s = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 part = reinterpret_cast<const float2 *>(fixed().scores[i][warp])[lane];
            s.x += part.x, s.y += part.y;
        }
        bool seen[2] = {int(2 * lane) < tokens, int(2 * lane + 1) < tokens};
        s = {seen[0] ? s.x * scale.x * to_log2 : -INFINITY, seen[1] ? s.y * scale.y * to_log2 : -INFINITY};
        float next = fmaxf(reference, __reduce_max_sync(kAllLanes, __float2int_ru(fmaxf(s.x, s.y))));
        float rescale = fast_exp2(reference - next), a = fast_exp2(s.x - next), b = fast_exp2(s.y - next);
        reference = next, total = total * rescale + a + b;
        reinterpret_cast<uint32_t *>(fixed().probabilities[warp])[lane] =
            pack_bf16(seen[0] ? a * kLift * scale.x : 0, seen[1] ? b * kLift * scale.y : 0);
        if (lane == 0)
            fixed().rescale[warp] = rescale;
    }

    __device__ __forceinline__ void sum_values(const uint8_t *page) {
        float rescale[2] = {fixed().rescale[g], fixed().rescale[g + 8]};
#pragma unroll
        for (int i = 0; i < 16; i++)
            sum[i / 8][i / 4 % 2][i % 4] *= rescale[i / 2 % 2];
        uint32_t values = shared_address(page) + lt_plane_offset(lane % 16, 32 * warp + lane / 16 * 16);
#pragma unroll
        for (int token = 0; token < LT_PAGE_TOKENS; token += 16) {
            uint32_t weights[4], raw[4]; // a raw word is two channels of two tokens
            ldmatrix_x4(weights, shared_address(&fixed().probabilities[lane % 16][token + lane / 16 * 8]));
            ldmatrix_x4_trans(raw, values + token * LT_TILE_ROW_BYTES);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                mma_bf16(sum[i][0], weights, dequant_fp8_bytes<0, 2>(raw[2 * i]),
                         dequant_fp8_bytes<0, 2>(raw[2 * i + 1]));
                mma_bf16(sum[i][1], weights, dequant_fp8_bytes<1, 3>(raw[2 * i]),
                         dequant_fp8_bytes<1, 3>(raw[2 * i + 1]));
            }
        }
    }
};

__device__ __forceinline__ void attend(const Job &job, const Duty &duty, const lt_solo_layer &layer, Reader &reader,
                                       uint32_t stamp) {
    if (duty.part == 0)
        store_token(job, duty, layer, reader, stamp);
    gather_with<LT_CEIL_DIV(kHeads * kEntryDim, 4 * kWorkers)>(
        job.mail->absorbed[0], kHeads * kEntryDim, stamp, [](unsigned at, float4 v) {
            four_of_x(at + at / kEntryDim * (kQueryStride - kEntryDim)) = {pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)};
        });
    Attention attention;
#pragma unroll 1
    for (int at = duty.pages - 1 - duty.part; at >= 0; at -= duty.parts) {
        attention.add_page(shared_memory().ring + reader.await().at, duty.position + 1 - at * LT_PAGE_TOKENS,
                           job.p.scale * kLog2e);
        reader.release();
    }
    attention.post_part(*job.mail, duty.part, stamp);
}

// A warp merges four channels of the block's head at a time, a part to each lane.
__device__ __forceinline__ void merge(const Job &job, const Duty &duty, uint32_t stamp) {
    unsigned thread = worker_index();
    Range channels = duty.slice_of(job, kLatentDim);
#pragma unroll 1
    for (int at = thread / 32 * 4; at < channels.count; at += 4 * kWarps) {
        int channel = channels.first + at;
        float reference = -1e30f, sum[5] = {}; // the last is the softmax's total
#pragma unroll 1
        for (int part = thread % 32; part < duty.parts; part += 32) {
            const uint32_t *from[2] = {&job.mail->parts[part][duty.head][channel], job.mail->softmax[duty.head][part]};
            Letter letter[2];
            do
                letter[0].look(from[0]), letter[1].look(from[1]);
            while (!letter[0].has(stamp) || !letter[1].has(stamp));
            float4 v = letter[0].values(), softmax = letter[1].values();
            float its = __uint_as_float(letter[1].words.x & ~0xFFu), next = fmaxf(reference, its);
            float old = fast_exp2(reference - next), weight = fast_exp2(its - next);
            float value[5] = {v.x, v.y, v.z, v.w, softmax.y};
#pragma unroll
            for (int i = 0; i < 5; i++)
                sum[i] = sum[i] * old + value[i] * weight;
            reference = next;
        }
        float share = fast_exp2(reference - __reduce_max_sync(kAllLanes, __float2int_rz(reference)));
#pragma unroll
        for (float &s : sum)
            s = warp_sum(s * share);
        float inverse = __fdividef(1, sum[4]);
        if (threadIdx.x % 32 == 0)
            post(&job.mail->mixed[duty.head][channel],
                 {sum[0] * inverse, sum[1] * inverse, sum[2] * inverse, sum[3] * inverse}, stamp);
    }
}

} // namespace lt::solo

#endif
