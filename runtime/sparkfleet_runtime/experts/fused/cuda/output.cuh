// Writes the caller's output, in its type.
#pragma once

#include "call.cuh"
#include "ptx.cuh"

// `index` counts fours of entries.
__device__ inline void write_output(const Call& call, int index, float4 v, bool keep) {
  if (call.out_dtype == kFloat) {
    store_global(static_cast<float4*>(call.out) + index, v, keep);
  } else {
    const uint2 bfloats{pack_bfloats(v.x, v.y), pack_bfloats(v.z, v.w)};
    store_global(static_cast<uint2*>(call.out) + index, call.out_dtype == kHalf ? pack(v) : bfloats, keep);
  }
}
