// The 128-point Hadamard transform of a warp's values, of which lane L holds entries 4L to 4L + 3.
#pragma once

#include "call.cuh"
#include "ptx.cuh"

// On the tensor cores, in fp16. A multiplication mixes the entries of four neighbouring lanes and
// transposes; the second mixes the rest and transposes back.
class HalfHadamard {
 public:
  // Results lack this factor, as fp16 holds the matrices' entries exactly only without it.
  static constexpr float kMissing = 1.41421356f;

  __device__ HalfHadamard() {
    const int lane = threadIdx.x % 32, row = lane / 4, column = lane % 4 * 2;
    const auto entry = [&](int c) { return __popc(row & c) % 2 ? -0.25f : 0.25f; };
    h8_ = pack(entry(column), entry(column + 1));
  }

  __device__ uint2 operator()(uint2 values) const {
    const uint2 mixed = mma_half({h8_, h8_, h8_, h8_ ^ 0x80008000}, values);
    return mma_half({h8_, 0, 0, h8_}, mixed);
  }

 private:
  uint32_t h8_;  // this lane's part of the 8x8 matrix
};

// By shuffles, in fp32.
__device__ inline float4 hadamard(float4 v) {
  constexpr float kScale = 0.08838834765f;  // 128^-1/2
  v = {v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
  v = {v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w};
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
    const auto mix = [&](float own) { return sign * own + __shfl_xor_sync(kAllLanes, own, bit); };
    v = {mix(v.x), mix(v.y), mix(v.z), mix(v.w)};
  }
  return {v.x * kScale, v.y * kScale, v.z * kScale, v.w * kScale};
}

__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// This lane's four of 128 fp16 numbers.
__device__ inline uint2 load_block(const uint16_t* block) {
  return __ldcg(reinterpret_cast<const uint2*>(block) + threadIdx.x % 32);
}
