// From the products of gate and up to the input of down. A warp takes one Hadamard block of one slot.
#include "hadamard.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kUnroll = 8;

// This lane's entries of a block that is in plain order, when it works in the order of the products.
__device__ int own_pair(int half) { return product_column(threadIdx.x % 32 * 4 + 2 * half) / 2; }

__device__ float4 load_scales(const uint16_t* block) {
  const uint32_t* pairs = reinterpret_cast<const uint32_t*>(block);
  return unpack({pairs[own_pair(0)], pairs[own_pair(1)]});
}

// The comparisons let a NaN through.
__device__ float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

__global__ void __launch_bounds__(32 * kWarps) activate(const Call call) {
  const int slot = blockIdx.x * kWarps + threadIdx.x / 32, column = blockIdx.y * kBlock;
  const int expert = slot < call.slots() ? call.expert_of(slot) : -1;
  if (expert < 0) return await_previous();
  const float4 gate_svh = load_scales(call.svh(expert, kGate) + column);
  const float4 up_svh = load_scales(call.svh(expert, kUp) + column);
  const float4 down_suh = load_scales(call.suh(expert, kDown) + column);
  await_previous();
  start_next();

  float4 gate{}, up{};
  const uint16_t* products = call.products + (slot * call.splits * 2 * call.width + column);
  const auto add = [&](int split) {
    gate = gate + unpack(load_block(products + 2 * split * call.width));
    up = up + unpack(load_block(products + (2 * split + 1) * call.width));
  };
  int split = 0;
  for (; split + kUnroll <= call.splits; split += kUnroll) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) add(split + i);
  }
#pragma unroll 2
  for (; split < call.splits; ++split) add(split);

  gate = hadamard(gate) * gate_svh * kMissingScale;
  up = hadamard(up) * up_svh * kMissingScale;
  const float4 inner{swiglu(gate.x, up.x, call.limit), swiglu(gate.y, up.y, call.limit),
                     swiglu(gate.z, up.z, call.limit), swiglu(gate.w, up.w, call.limit)};
  const uint2 rotated = pack(hadamard(inner * down_suh));
  uint32_t* pairs = reinterpret_cast<uint32_t*>(call.inner + (slot * call.width + column));
  pairs[own_pair(0)] = rotated.x;
  pairs[own_pair(1)] = rotated.y;
}

}  // namespace

extern "C" cudaError_t launch_activate(const Call* call, cudaStream_t stream) {
  const dim3 grid(ceil_div(call->slots(), kWarps), call->width / kBlock);
  return launch(activate, grid, 32 * kWarps, 0, *call, stream);
}
