// From the products of down to the output. A warp takes one Hadamard block of one token, and adds its
// experts in the order of their slots.
#include <cuda_bf16.h>

#include "hadamard.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kChoices = 8;  // loaded at once

__device__ uint32_t pack_bfloats(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ void write(const Call& call, int index, float4 v) {
  if (call.out_dtype == kFloat) {
    static_cast<float4*>(call.out)[index] = v;
  } else {
    static_cast<uint2*>(call.out)[index] =
        call.out_dtype == kHalf ? pack(v) : uint2{pack_bfloats(v.x, v.y), pack_bfloats(v.z, v.w)};
  }
}

template <int kSplits>
__global__ void __launch_bounds__(32 * kWarps) combine(const Call call) {
  const int lane = threadIdx.x % 32, token = blockIdx.y, column = (blockIdx.x * kWarps + threadIdx.x / 32) * kBlock;
  if (column >= call.columns) return await_previous();
  const HalfHadamard rotate;
  float4 sum{};
  for (int first = token * call.top_k, end = first + call.top_k; first < end; first += kChoices) {
    const bool holds = lane < kChoices && first + lane < end;
    const int own_expert = holds ? call.expert_of(first + lane) : -1;
    const float own_weight = holds ? call.weights[first + lane] : 0;
    const unsigned named = __ballot_sync(kAllLanes, own_expert >= 0);
    uint2 svh[kChoices] = {}, products[kChoices][kSplits] = {};
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      const int expert = __shfl_sync(kAllLanes, own_expert, i);
      if (named >> i & 1) svh[i] = load_block(call.svh(expert, kDown) + call.first_column + column);
    }
    await_previous();
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
#pragma unroll
      for (int split = 0; split < kSplits; ++split)
        if (named >> i & 1)
          products[i][split] = load_block(call.products + (((first + i) * kSplits + split) * call.columns + column));
    }
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      float4 product = unpack(products[i][0]);
#pragma unroll
      for (int split = 1; split < kSplits; ++split) product = product + unpack(products[i][split]);
      const float weight = __shfl_sync(kAllLanes, own_expert >= 0 ? own_weight : 0, i);
      sum = sum + unpack(rotate(kSplits == 1 ? products[i][0] : pack(product))) * unpack(svh[i]) * weight;
    }
  }
  write(call, (token * call.hidden + call.first_column + column) / 4 + lane, sum * HalfHadamard::kMissing);
}

}  // namespace

extern "C" cudaError_t launch_combine(const Call* call, cudaStream_t stream) {
  const auto kernel = call->splits == 1 ? combine<1> : call->splits == 2 ? combine<2> : combine<4>;
  return launch(kernel, dim3(ceil_div(call->columns, kWarps * kBlock), call->tokens), 32 * kWarps, 0, *call, stream);
}

extern "C" const char* describe_error(cudaError_t error) { return cudaGetErrorString(error); }
