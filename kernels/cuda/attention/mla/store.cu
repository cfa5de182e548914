// The operation mla_store as a kernel of its own, a block for each row.
#include "kernels/cuda/attention/mla/store.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

constexpr int kWarps = 5;

__global__ __launch_bounds__(32 * kWarps) void store_kernel(const __grid_constant__ lt_mla_store_params p) {
    pdl_trigger();
#pragma unroll 1
    for (int piece = threadIdx.x / 32; piece < mla_store_pieces(p); piece += kWarps)
        store_mla_piece(p, blockIdx.x, piece);
}

} // namespace

bool mla_store_fits(const lt_mla_store_params &p) {
    return p.cache.latent_dim <= MlaEntry::kMostLatent && p.cache.rope_dim <= MlaEntry::kMostRope;
}

void mla_store(lt_backend *backend, const lt_mla_store_params *p) {
    Context &ctx = context(backend);
    if (!mla_store_fits(*p))
        return fail(ctx, "mla_store", "the latent may have at most 512 values and the rotated key 256");
    launch(ctx, "mla_store", store_kernel, {dim3(p->batch.rows), 32 * kWarps}, *p);
}

} // namespace lt
