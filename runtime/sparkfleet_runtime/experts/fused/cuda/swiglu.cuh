// From gate and up to one Hadamard block of down's input.
#pragma once

#include "ranges.cuh"

// The comparisons let a NaN through.
__device__ inline float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

__device__ inline float4 swiglu(float4 gate, float4 up, float limit) {
  return {swiglu(gate.x, up.x, limit), swiglu(gate.y, up.y, limit), swiglu(gate.z, up.z, limit),
          swiglu(gate.w, up.w, limit)};
}

// A Hadamard block of down's input in fp16, either before its rotation or after.
struct InnerBlock {
  uint2 values;  // this lane's, divided by the factor for their size
  float size;    // the largest magnitude, before that division
};

// The whole warp calls this.
__device__ inline InnerBlock inner_block(const Call& call, float4 v) {
  const float size = largest(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
  return {pack(v * inverse(inner_factor(call, size))), size};
}
