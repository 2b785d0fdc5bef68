// From the products of gate and up to the input of down. A block takes one slot, and each of its warps one
// Hadamard block.
#include "swiglu.cuh"

namespace {

constexpr int kMostWarps = 32;
constexpr int kMostSplits = 8;

// This lane's entries of a block that is in plain order, when it works in the order of the products.
__device__ int own_pair(int half) { return product_column(threadIdx.x % 32 * 4 + 2 * half) / 2; }

__device__ float4 load_scales(const uint16_t* block) {
  const uint32_t* pairs = reinterpret_cast<const uint32_t*>(block);
  return unpack({pairs[own_pair(0)], pairs[own_pair(1)]});
}

// Returns the block's size. All loads for up to kSplits splits are in flight at once.
template <int kSplits>
__device__ float activate_block(const Call& call, int slot, int expert, int column) {
  const float4 gate_svh = load_scales(call.svh(expert, kGate) + column);
  const float4 up_svh = load_scales(call.svh(expert, kUp) + column);
  const float4 down_suh = load_scales(call.suh(expert, kDown) + column);
  await_previous();
  start_next();

  float4 gate{}, up{};
  const unsigned first = slot * call.splits * 2 * call.width + column;
  // Lane i fetches the factor of part i.
  const int own_part = min(int(threadIdx.x % 32), 2 * call.splits - 1);
  const float factor = __ldcg(call.factors + (first + own_part * call.width) / kBlock);
  const uint16_t* products = call.products + first;
  uint2 parts[kSplits][2] = {};
#pragma unroll
  for (int split = 0; split < kSplits; ++split, products += 2 * call.width) {
    if (split >= call.splits) continue;
    parts[split][kGate] = load_block(products);
    parts[split][kUp] = load_block(products + call.width);
  }
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    gate = gate + unpack(parts[split][kGate]) * __shfl_sync(kAllLanes, factor, 2 * split);
    up = up + unpack(parts[split][kUp]) * __shfl_sync(kAllLanes, factor, 2 * split + 1);
  }

  gate = hadamard(gate) * gate_svh * kMissingScale;
  up = hadamard(up) * up_svh * kMissingScale;
  const InnerBlock block = inner_block(call, hadamard(swiglu(gate, up, call.limit) * down_suh));
  uint32_t* pairs = reinterpret_cast<uint32_t*>(call.inner + (slot * call.width + column));
  pairs[own_pair(0)] = block.values.x;
  pairs[own_pair(1)] = block.values.y;
  return block.size;
}

template <int kSplits>
__global__ void __launch_bounds__(32 * kMostWarps) activate(const Call call) {
  __shared__ float sizes[kMostWarps];
  const int slot = blockIdx.x, expert = call.expert_of(slot), block = threadIdx.x / 32;
  if (expert < 0) return await_previous();
  const float weight = call.weights[slot];
  const float size = activate_block<kSplits>(call, slot, expert, block * kBlock);
  if (threadIdx.x % 32 == 0) sizes[block] = size;
  const bool divided = __syncthreads_or(!inner_fits(call, size));
  if (threadIdx.x >= 32) return;
  const float factor = divided ? level_inner(call, slot, sizes) : 1;
  if (threadIdx.x == 0) call.shares[slot] = {weight * factor};
}

}  // namespace

extern "C" cudaError_t launch_activate(const Call* call, cudaStream_t stream) {
  const int splits = call->splits;
  if (splits > kMostSplits) return cudaErrorInvalidValue;
  const auto kernel = splits <= 2 ? activate<2> : splits <= 4 ? activate<4> : activate<kMostSplits>;
  return launch(kernel, call->slots(), call->width / kBlock * 32, 0, *call, stream);
}
