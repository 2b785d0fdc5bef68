// Keeps the tensor cores' operands and products within fp16's range.
//
// A row that is too large or too small is divided by a power of two, its factor, which costs no precision.
// Its products are multiplied by that again in fp32. Ordinary rows have the factor 1.
#pragma once

#include "hadamard.cuh"

// Brings numbers whose largest magnitude is `size` to just under `most`.
__device__ inline float factor_for(float size, float most) {
  const int exponent = (__float_as_int(size) >> 23) - (__float_as_int(most) >> 23) + 1;
  return __int_as_float((127 + max(-126, min(exponent, 126))) << 23);
}

__device__ inline float inverse(float factor) { return __int_as_float((254 << 23) - __float_as_int(factor)); }

// The largest input that `count` weights, whose rms is 1.24, cannot multiply out of range.
__device__ inline float safe_input(int count) { return __fdividef(0x1p15f, count); }

// Of the whole warp's. Magnitudes are ordered as their bits are.
__device__ inline float largest(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
}

// A pair of states times its pair of input scales.
__device__ inline float2 scaled_states(uint32_t states, bool bfloat, uint32_t suh) {
  const float2 values = bfloat ? unpack_bfloats(states) : __half22float2(as_pair(states));
  const float2 scales = __half22float2(as_pair(suh));
  return {values.x * scales.x, values.y * scales.y};
}

// For a block of Call::inner whose largest magnitude is `size`.
__device__ inline bool inner_fits(const Call& call, float size) {
  return (size >= 0x1p-12f) & (size <= safe_input(call.width));
}

__device__ inline float inner_factor(const Call& call, float size) {
  return inner_fits(call, size) ? 1.0f : factor_for(size, safe_input(call.width));
}

// Each block of a row of Call::inner is written with a factor of its own. This gives all of them that of the
// largest, and returns it. The whole warp calls this.
__device__ inline float level_inner(const Call& call, int slot, const float* sizes) {
  const int blocks = call.width / kBlock;
  float size = 0;
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) size = fmaxf(size, sizes[block]);
  const float common = inner_factor(call, size);
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    uint16_t* const values = call.inner + (slot * call.width + block * kBlock);
    const float scale = inner_factor(call, sizes[block]) * inverse(common);
    reinterpret_cast<uint2*>(values)[threadIdx.x % 32] = pack(unpack(load_block(values)) * scale);
  }
  return common;
}
