// The 128-point Hadamard transform of a warp's values, four to a lane, in three ways.
#pragma once

#include "call.cuh"
#include "ptx.cuh"

// On the tensor cores it is a 16-point and an 8-point transform, in fp16. Both matrices have entries of
// +-1/4, which fp16 holds exactly, so results lack this factor.
constexpr float kMissingScale = 1.41421356f;

__device__ inline uint32_t hadamard_entries(int row, int even_column) {
  const float first = __popc(row & even_column) % 2 ? -0.25f : 0.25f;
  return pack(first, row % 2 ? -first : first);
}

// Takes the values as two transposed 8x8 matrices, and gives them as two plain ones.
class InputHadamard {
 public:
  __device__ uint2 operator()(uint2 values) const {
    return mma_half(mma_half({h8_, h8_, h8_, h8_ ^ 0x80008000}, values), h8_);
  }

 private:
  const uint32_t h8_ = hadamard_entries(threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
};

// Lane L takes positions 4L to 4L + 3 of Call::products, and gets those columns. The first multiplication
// mixes the values of four neighbouring lanes and transposes; the second mixes the rest and transposes back.
class OutputHadamard {
 public:
  // If `plain`, it takes columns 4L to 4L + 3 instead.
  __device__ explicit OutputHadamard(bool plain = false) {
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    const auto entries = [&](int output_half, int input_half) {
      const int position = 4 * q + 2 * input_half;
      const int column = plain ? position : product_column(position);
      return hadamard_entries(g / 2 * 4 + 2 * output_half + g % 2, column);
    };
    h16_ = {entries(0, 0), entries(1, 0), entries(0, 1), entries(1, 1)};
    h8_ = hadamard_entries(g, 2 * q);
  }

  __device__ uint2 operator()(uint2 values) const {
    return mma_half({h8_, 0, 0, h8_}, mma_half(h16_, values));
  }

 private:
  uint4 h16_;
  uint32_t h8_;
};

// By shuffles, in fp32. Input in the order of Call::products gives output in that order.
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

__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
__device__ inline float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// This lane's four of 128 fp16 numbers.
__device__ inline uint2 load_block(const uint16_t* base, unsigned offset = 0) {
  return __ldcg(reinterpret_cast<const uint2*>(base + threadIdx.x % 32 * 4 + offset));
}
