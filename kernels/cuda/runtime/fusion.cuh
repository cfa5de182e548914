// Operator fusion for steps of a few tokens. Operations that can be part of a GEMM are recorded instead of launched,
// and the record is run, with as few kernels as it allows, when anything else needs the stream.
#pragma once

#include <variant>
#include <vector>

#include "kernels/cuda/comm/peers.cuh"
#include "kernels/mhc.h"
#include "kernels/v4_attention.h"

namespace lt {

using Recorded =
    std::variant<lt_linear_params, lt_add_norm_params, lt_norm_params, lt_mla_store_params, lt_v4_store_params,
                 lt_mhc_mix_params, lt_route_params, lt_experts_params, lt_combine_params, PeerSum>;

struct Record : std::vector<Recorded> {};

// Records the operation if it has few enough rows, or is an all-reduce, or may take one in; otherwise runs it.
void record_or_run(lt_backend *backend, const Recorded &operation, int rows);

void run_record(Context &ctx);

size_t fusion_workspace_bytes(const Context &ctx);

} // namespace lt
