// What the host passes to every kernel, and how kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

constexpr int kBlock = 128;  // entries that one Hadamard transform mixes
constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Up to this many groups of 8 rows, the tensor cores have time to add the two terms of each weight, for
// which they are given every input twice. Larger batches get finished weights.
constexpr int kDoubledGroups = 2;

enum Projection : int { kGate, kUp, kDown };
enum Dtype : int { kHalf, kBfloat, kFloat };

struct alignas(16) Matrix {
  int64_t offset;  // of its trellis, in bytes
  int64_t k;       // bits a weight
};

// Rows of one expert that are multiplied together. A row is a slot: token * top_k + choice.
struct alignas(16) Batch {
  int expert;
  int first;   // index into Call::order
  int rows;    // 0 past the last batch
  int groups;  // of 8 rows; picks the inner loop
};

// Mirrored field by field in library.py.
struct Call {
  // The layer
  const char* trellis;
  const uint16_t* scales;  // fp16 [experts, 3, hidden + width]: suh, then svh
  const Matrix* matrices;  // [experts, 3]
  // The caller's tensors
  const uint16_t* states;  // [tokens, hidden]
  const void* ids;         // [slots]
  const float* weights;    // [slots]
  void* out;               // [tokens, hidden]
  // Scratch
  Batch* batches;
  int* order;          // the slots, by expert
  uint16_t* products;  // fp16 [slots, splits, projections, columns], not yet rotated back
  uint16_t* inner;     // fp16 [slots, width]: down's input, rotated

  int experts, hidden, width;
  float limit;
  int tokens, top_k;
  int long_ids, states_dtype, out_dtype;
  int batch_count;  // at most; each gets its blocks
  int batch_groups;
  int routed;  // 0: there is no routing kernel, and blocks find their rows themselves

  // The multiplication at hand
  int down;  // or else gate and up
  int splits;
  int first_column, columns;
  int late;

  __host__ __device__ int slots() const { return tokens * top_k; }

  // -1 if the slot's id names no expert.
  __device__ int expert_of(int slot) const {
    const int64_t id = long_ids ? static_cast<const int64_t*>(ids)[slot] : static_cast<const int*>(ids)[slot];
    return id >= 0 && id < experts ? id : -1;
  }

  __device__ const uint16_t* suh(int expert, int projection) const {
    return scales + int64_t(3 * expert + projection) * (hidden + width);
  }

  __device__ const uint16_t* svh(int expert, int projection) const {
    return suh(expert, projection) + (projection == kDown ? width : hidden);
  }
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A kernel may start before the one ahead of it has ended, and so must call await_previous().
inline cudaError_t launch(void (*kernel)(Call), dim3 grid, int threads, int shared_bytes, const Call& call,
                          cudaStream_t stream) {
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = !(call.late & 8);
  const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, call);
}
