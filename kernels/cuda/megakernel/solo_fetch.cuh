// The solo kernel's fetching warp. It fills the ring with this block's weights and pages in the order of their use, as
// far ahead as there is room. Of the layer's results it waits only for the router's.
#pragma once

#include "kernels/cuda/megakernel/solo.cuh"
#include "kernels/cuda/moe/topk.cuh"

#if LT_HOPPER

namespace lt::solo {

// `count` pairs of rows, one from each run. `second` is the first row of the second run.
struct Runs {
    int first, second, count;

    __device__ static Runs halves(Range rows) { return {rows.first, rows.first + rows.count / 2, rows.count / 2}; }
};

class Producer {
  public:
    __device__ __forceinline__ Producer(const Job &j, const Duty &d) : job(j), duty(d) {}

    // One loop keeps the code small, which counts where each instruction runs once a layer.
    __device__ __forceinline__ void fetch_layer(const lt_solo_layer &layer, uint32_t stamp) {
        enum { kAbsorbKey = 2, kAbsorbValue, kFirstExpert = 5 };
        const lt_matrix *matrices = &layer.qkv;
        Experts experts(job.p, layer);
        int first_routed = kFirstExpert + 2 * experts.sure;
        int first = kFirstExpert, count = experts.sure, expert = layer.router.rows + threadIdx.x % 32; // by lane
        Range inner = duty.part_of(layer.down.cols);
        prefetch_vectors(layer);
#pragma unroll 1
        for (int step = 0; step < first_routed + 2 * experts.routed; step++) {
            if (step == kAbsorbValue)
                fetch_pages(layer.cache);
            if (step == first_routed)
                first = step, count = experts.routed, expert = route(layer, stamp);
            bool down = step >= first + count;
            const lt_matrix &weight = matrices[step < first ? step : kFirstExpert + down];
            int index = 0;
            Runs runs = Runs::halves(duty.rows_of(weight));
            if (step == kAbsorbKey || step == kAbsorbValue)
                index = duty.head, runs = Runs::halves(duty.slice_of(job, weight.rows));
            if (step >= first)
                index = __shfl_sync(kAllLanes, expert, step - first - (down ? count : 0));
            if (step >= first && !down)
                runs = {inner.first, layer.down.cols + inner.first, inner.count};
            bool urgent = step == 0 || step >= first_routed || (step >= first && !experts.routed);
            fetch(weight, index, runs, urgent);
        }
    }

  private:
    const Job &job;
    const Duty &duty;
    uint64_t policy = cache_policy(true);
    unsigned turn = 0, oldest = 0; // the parcels between them may still be in use
    unsigned head = 0, lap = 0;    // the next free byte of the ring, and the bytes of all earlier laps
    unsigned start = 0;            // lane i: where the parcel in slot i starts, laps included

    unsigned due = clock(); // of the next piece that is not urgent, in the lane that asks for them

    // Mail waits in memory's queues behind every weight that has been asked for, so those that are needed only later
    // are asked for a little below an H200's rate.
    __device__ __forceinline__ void copy(uint8_t *to, const uint8_t *from, int bytes, Barrier &landed, bool urgent) {
        constexpr int kPiece = 8 << 10, kClocksPerKib = 70, kSlackClocks = 300;
        if (urgent)
            return tma_load_1d(to, from, bytes, landed, policy);
#pragma unroll 1
        for (int at = 0; at < bytes; at += kPiece) {
            int size = min(kPiece, bytes - at), late;
            // `due` is never far ahead, unless the clock has wrapped around since.
            do
                late = unsigned(clock()) - due;
            while (late < 0 && late >= -(kPiece * kClocksPerKib >> 10));
            due = (late < 0 || late > kSlackClocks ? due + late - kSlackClocks : due) + (size * kClocksPerKib >> 10);
            tma_load_1d(to + at, from + at, size, landed, policy);
        }
    }

    // Waits for room, and returns where it starts.
    __device__ __forceinline__ int open_parcel(unsigned size) {
        size = LT_ROUND_UP(size, 128);
        if (head + size > kRingBytes)
            head = 0, lap += kRingBytes;
        for (; oldest < turn; oldest++) {
            unsigned oldest_start = __shfl_sync(kAllLanes, start, oldest % kParcels);
            if (turn - oldest < kParcels && lap + head + size - oldest_start <= kRingBytes)
                break;
            fixed().used[oldest % kParcels].wait(oldest / kParcels);
        }
        // Two parcels on their way keep memory busy, and any more would only hold up the mail.
        constexpr int kInFlight = 2;
        if (turn >= kInFlight)
            fixed().landed[(turn - kInFlight) % kParcels].wait((turn - kInFlight) / kParcels);
        if (threadIdx.x % 32 == turn % kParcels)
            start = lap + head;
        head += size;
        return head - size;
    }

    __device__ __forceinline__ void fetch(const lt_matrix &weight, int index, Runs runs, bool urgent) {
        constexpr int kMostParcelBytes = 45 << 10;
        unsigned cols = weight.cols, scale_bytes = 16 * count_chunks(cols);
        int most = min(__float2int_rz(__fdividef(kMostParcelBytes / 2, cols)), LT_SCALE_BLOCK);
        auto data = static_cast<const uint8_t *>(weight.data) + (size_t)(index * weight.rows) * cols;
        auto scales = reinterpret_cast<const uint8_t *>(weight.scales) +
                      index * LT_CEIL_DIV((unsigned)weight.rows, LT_SCALE_BLOCK) * scale_bytes;
#pragma unroll 1
        for (int done = 0; done < runs.count; done += most, turn++) {
            unsigned row[2] = {unsigned(runs.first + done), unsigned(runs.second + done)}, scale_sizes[2];
            Parcel parcel{0, min(most, runs.count - done)};
            unsigned run_bytes = parcel.pairs * cols;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                parcel.in_band[i] = LT_SCALE_BLOCK - row[i] % LT_SCALE_BLOCK;
                scale_sizes[i] = scale_bytes << (parcel.pairs > parcel.in_band[i]);
            }
            parcel.at = open_parcel(4 * scale_bytes + 2 * run_bytes);
            uint8_t *to = shared_memory().ring + parcel.at;
            Barrier &landed = fixed().landed[turn % kParcels];
            if (!elect_one())
                continue;
            fixed().parcel[turn % kParcels] = parcel;
            landed.arrive_expect_tx(scale_sizes[0] + scale_sizes[1] + 2 * run_bytes);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                tma_load_1d(to + 2 * i * scale_bytes, scales + row[i] / LT_SCALE_BLOCK * scale_bytes, scale_sizes[i],
                            landed, policy);
                copy(to + 4 * scale_bytes + i * run_bytes, data + row[i] * cols, run_bytes, landed, urgent);
            }
        }
    }

    // Each lane looks up one of the next 32 pages.
    __device__ __forceinline__ void fetch_pages(const lt_mla_cache &cache) {
        int page = 0;
#pragma unroll 1
        for (int at = duty.pages - 1 - duty.part, i = 0; at >= 0; at -= duty.parts, i++) {
            int ahead = at - int(threadIdx.x % 32) * duty.parts;
            if (i % 32 == 0 && ahead >= 0 && duty.page)
                page = duty.page[ahead];
            auto from = static_cast<const uint8_t *>(cache.pages) +
                        (size_t)__shfl_sync(kAllLanes, page, i % 32) * kMlaPageBytes;
            int to = open_parcel(kMlaPageBytes), slot = turn++ % kParcels;
            if (!elect_one())
                continue;
            fixed().parcel[slot].at = to;
            fixed().landed[slot].arrive_expect_tx(kMlaPageBytes);
            tma_load_1d(shared_memory().ring + to, from, kMlaPageBytes, fixed().landed[slot], policy);
        }
    }

    // Every block picks for itself, which saves a round of mail. The workers get the weights with the next parcel.
    __device__ __forceinline__ int route(const lt_solo_layer &layer, uint32_t stamp) {
        lt_route_params p = job.p.route;
        p.router = layer.router, p.bias = layer.router_bias, p.table = nullptr, p.sqrt_softplus = false;
        int lane = threadIdx.x % 32;
        float bias[kMostRouted / 32], weight = 0;
#pragma unroll
        for (int i = 0; i < kMostRouted / 32; i++)
            bias[i] = p.bias && 32 * i + lane < p.router.rows ? p.bias[32 * i + lane] : 0;
        if (4 * lane < p.router.rows)
            reinterpret_cast<float4 *>(fixed().logits)[lane] = receive(job.mail->logits + 4 * lane, stamp);
        __syncwarp();
        int expert = select_top_k(p, 0, Candidates<kMostRouted / 32>(p, fixed().logits, bias), weight);
        fixed().pick_weight[lane] = weight;
        __syncwarp();
        return expert;
    }

    // The workers read these straight from L2.
    __device__ __forceinline__ void prefetch_vectors(const lt_solo_layer &layer) const {
        if (!elect_one())
            return;
        if (blockIdx.x < layer.router.rows)
            tma_prefetch_l2(router_row(layer), layer.router.cols * sizeof(bf16));
        if (blockIdx.x != gridDim.x / 2)
            return;
        tma_prefetch_l2(layer.attention_norm, layer.qkv.cols * sizeof(float));
        tma_prefetch_l2(layer.k_norm, kLatentDim * sizeof(float));
        tma_prefetch_l2(layer.ffn_norm, layer.qkv.cols * sizeof(float));
    }
};

} // namespace lt::solo

#endif
