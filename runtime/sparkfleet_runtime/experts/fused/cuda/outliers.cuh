// Rows of states whose products with gate or up leave fp16's range.
//
// To measure the states beforehand would cost every call a pass over them. So a block multiplies first, and
// only if it then finds such a row does it give the row a factor and multiply again.
#pragma once

#include "ranges.cuh"
#include "shape.cuh"

constexpr float kUnknownFactor = 0;

// Four products of a row. An input that overflowed has made all of them infinite or NaN. The upper bound
// leaves room for a Hadamard transform in fp16.
__device__ inline bool in_range(float a, float b, float c, float d) {
  const float size = fabsf(a) + fabsf(b) + fabsf(c) + fabsf(d);
  return size > 0x1p-9f && size < 0x1p12f;
}

// Marks the outliers, and tells the whole block whether there are any.
template <int G>
__device__ __forceinline__ bool find_outliers(const float4 (&sums)[G][kTiles], const Task& task,
                                              Shared& memory) {
  bool found = false;
#pragma unroll
  for (int group = 0; group < G; ++group) {
    const int row = 8 * group + threadIdx.x % 4 * 2;
    bool even = false, odd = false;
#pragma unroll
    for (int strip = 0; strip < kTiles; strip += 2) {
      const float4 a = sums[group][strip], b = sums[group][strip + 1];
      even |= row < task.rows && !in_range(a.x, a.z, b.x, b.z);
      odd |= row + 1 < task.rows && !in_range(a.y, a.w, b.y, b.w);
    }
    if (even) memory.factors[row] = kUnknownFactor;
    if (odd) memory.factors[row + 1] = kUnknownFactor;
    found |= even | odd;
  }
  return __syncthreads_or(found);
}

// The warps take the marked rows in turn.
__device__ inline void measure_outliers(const Call& call, const Task& task, Shared& memory) {
  const uint32_t* const suh = reinterpret_cast<const uint32_t*>(task.suh);
#pragma unroll 1
  for (int row = threadIdx.x / 32; row < task.rows; row += kWarps) {
    if (memory.factors[row] != kUnknownFactor) continue;
    const uint32_t* const states = reinterpret_cast<const uint32_t*>(call.states) + memory.sources[row] / 4;
    const int end = task.end_stage * kBlock / 2;
    float size = 0;
    for (int pair = task.first_stage * kBlock / 2 + threadIdx.x % 32; pair < end; pair += 32) {
      const float2 values = scaled_states(states[pair], call.states_dtype == kBfloat, suh[pair]);
      size = fmaxf(size, fmaxf(fabsf(values.x), fabsf(values.y)));
    }
    size = largest(size);
    __syncwarp();
    if (threadIdx.x % 32 == 0) memory.factors[row] = factor_for(size, safe_input(call.hidden));
  }
  __syncthreads();
}

// By which the host has divided a row.
__device__ inline float prescale(const Call& call, const Shared& memory, int row) {
  return call.prescales ? call.prescales[memory.sources[row] / (2 * call.hidden)] : 1.0f;
}
