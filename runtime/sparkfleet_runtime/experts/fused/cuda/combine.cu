// From the products of down to the output. A warp takes one Hadamard block of one token, and adds its
// experts in the order of their slots.
#include "hadamard.cuh"
#include "output.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kChoices = 8;  // loaded at once

__global__ void __launch_bounds__(32 * kWarps) combine(const Call call) {
  const int lane = threadIdx.x % 32, token = blockIdx.y;
  const int column = (blockIdx.x * kWarps + threadIdx.x / 32) * kBlock;
  if (column >= call.columns) return await_previous();
  const uint16_t* const first_svh = call.svh(0, kDown) + call.first_column + column;
  const OutputHadamard rotate;
  float4 sum{};
  for (int first = token * call.top_k, last = first + call.top_k - 1; first <= last; first += kChoices) {
    // Lane i looks up choice i. All loads are made, for speed; those of unnamed experts are then dropped.
    const int slot = min(first + lane % kChoices, last), expert = call.expert_of(slot);
    const float weight = call.shares[slot].weight;
    const unsigned named = __ballot_sync(kAllLanes, expert >= 0 && first + lane <= last);
    const unsigned svh_offset = max(expert, 0) * 3 * (call.hidden + call.width);
    uint2 svh[kChoices], products[kChoices];
#pragma unroll
    for (int i = 0; i < kChoices; ++i) svh[i] = load_block(first_svh, __shfl_sync(kAllLanes, svh_offset, i));
    await_previous();
#pragma unroll
    for (int i = 0; i < kChoices; ++i)
      products[i] = load_block(call.products + column, min(first + i, last) * call.columns);
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const float4 term = unpack(rotate(products[i])) * unpack(svh[i]) * __shfl_sync(kAllLanes, weight, i);
      if (named >> i & 1) sum = sum + term;
    }
  }
  const int index = (token * call.hidden + call.first_column + column) / 4 + lane;
  write_output(call, index, sum * kMissingScale, true);
}

}  // namespace

extern "C" cudaError_t launch_combine(const Call* call, cudaStream_t stream) {
  const dim3 grid(ceil_div(call->columns, kWarps * kBlock), call->tokens);
  return launch(combine, grid, 32 * kWarps, 0, *call, stream);
}

extern "C" const char* describe_error(cudaError_t error) { return cudaGetErrorString(error); }
