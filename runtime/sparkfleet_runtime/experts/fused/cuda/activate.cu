// From the products of gate and up to the input of down. A warp takes one Hadamard block of one slot.
#include "hadamard.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kUnroll = 8;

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
  const uint2 gate_svh = load_block(call.svh(expert, kGate) + column);
  const uint2 up_svh = load_block(call.svh(expert, kUp) + column);
  const uint2 down_suh = load_block(call.suh(expert, kDown) + column);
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

  gate = hadamard(gate) * unpack(gate_svh) * HalfHadamard::kMissing;
  up = hadamard(up) * unpack(up_svh) * HalfHadamard::kMissing;
  const float4 inner{swiglu(gate.x, up.x, call.limit), swiglu(gate.y, up.y, call.limit),
                     swiglu(gate.z, up.z, call.limit), swiglu(gate.w, up.w, call.limit)};
  uint2* target = reinterpret_cast<uint2*>(call.inner + (slot * call.width + column));
  target[threadIdx.x % 32] = pack(hadamard(inner * unpack(down_suh)));
}

}  // namespace

extern "C" cudaError_t launch_activate(const Call* call, cudaStream_t stream) {
  const dim3 grid(ceil_div(call->slots(), kWarps), call->width / kBlock);
  return launch(activate, grid, 32 * kWarps, 0, *call, stream);
}
