// The output of the direct shapes. Down adds each slot's terms to its token's sums, for as many columns at a
// time as the L2 cache holds. In both kernels a warp takes one token.
//
// Atomics add in any order, and yet the sums do not vary: each term is first rounded to a multiple of its
// token's quantum, a power of two so large that fp32 holds every partial sum exactly.
#include "output.cuh"
#include "ranges.cuh"

namespace {

constexpr int kWarps = 8;
constexpr int kUnroll = 8;

// To add and subtract this rounds a number below 2^22 quanta to a whole number of them. Larger numbers come
// out right too, but the last bit of their sum may depend on the order.
__device__ float rounder_for(float bound) {
  const int exponent = min((__float_as_int(bound) >> 23 & 255) + 2, 253);
  return __int_as_float(exponent << 23 | 1 << 22);
}

__device__ int own_token() { return blockIdx.x * kWarps + threadIdx.x / 32; }

__device__ float4* own_sums(const Call& call, int token) {
  return reinterpret_cast<float4*>(call.sums + token * call.columns) + threadIdx.x % 32;
}

// Finds the token's shares, a slot to a lane, and clears its sums.
__global__ void __launch_bounds__(32 * kWarps) open_sums(const Call call) {
  const int token = own_token(), lane = threadIdx.x % 32;
  await_previous();
  start_next();
  if (token >= call.tokens) return;
  const int blocks = call.width / kBlock, begin = token * call.top_k, end = begin + call.top_k;
  float bound = 0;
  for (int first = begin; first < end; first += 32) {
    const int slot = first + lane, expert = slot < end ? call.expert_of(slot) : -1;
    bool divided = false;
    if (expert >= 0) {
      const float weight = call.weights[slot], svh = call.matrices[3 * expert + kDown].largest_svh;
      float size = 0;
      for (int block = 0; block < blocks; ++block) {
        const float own = call.sizes[slot * blocks + block];
        size = fmaxf(size, own);
        divided |= !inner_fits(call, own);
      }
      call.shares[slot].weight = weight * inner_factor(call, size);
      // At a width of 512 this is some 40 standard deviations of a term.
      bound += fabsf(weight) * size * svh * (0.3f * call.width);
    }
    for (unsigned lanes = __ballot_sync(kAllLanes, divided); lanes; lanes &= lanes - 1) {
      const int other = first + __ffs(lanes) - 1;
      level_inner(call, other, call.sizes + other * blocks);
    }
  }
  for (int bit = 1; bit < 32; bit *= 2) bound += __shfl_xor_sync(kAllLanes, bound, bit);
  for (int slot = begin + lane; slot < end; slot += 32) call.shares[slot].rounder = rounder_for(bound);
  for (int block = 0; block < call.columns / kBlock; ++block) own_sums(call, token)[32 * block] = {};
}

// Moves the sums to the output. They are then cleared for further columns, or dropped before they reach DRAM.
__global__ void __launch_bounds__(32 * kWarps) close_sums(const Call call) {
  const int token = own_token(), lane = threadIdx.x % 32;
  await_previous();
  start_next();
  if (token >= call.tokens) return;
  const bool more = call.first_column + call.columns < call.hidden;
  const int blocks = call.columns / kBlock;
  float4* const sums = own_sums(call, token);
  for (int first = 0; first < blocks; first += kUnroll) {
    float4 values[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) values[i] = __ldcg(sums + 32 * min(first + i, blocks - 1));
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int block = first + i;
      if (block >= blocks) break;
      const int index = (token * call.hidden + call.first_column + block * kBlock) / 4 + lane;
      write_output(call, index, values[i], false);
      __syncwarp();
      if (more) {
        sums[32 * block] = {};
      } else if (lane % 8 == 0) {
        discard_line(sums + 32 * block);
      }
    }
  }
}

}  // namespace

extern "C" cudaError_t launch_open_sums(const Call* call, cudaStream_t stream) {
  return launch(open_sums, ceil_div(call->tokens, kWarps), 32 * kWarps, 0, *call, stream);
}

extern "C" cudaError_t launch_close_sums(const Call* call, cudaStream_t stream) {
  return launch(close_sums, ceil_div(call->tokens, kWarps), 32 * kWarps, 0, *call, stream);
}
