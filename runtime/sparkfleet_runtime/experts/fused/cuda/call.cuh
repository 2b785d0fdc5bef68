// What the host passes to every kernel, and how kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

constexpr int kBlock = 128;      // entries that one Hadamard transform mixes
constexpr int kMostGroups = 16;  // of 8 rows, in a batch
constexpr unsigned kAllLanes = 0xFFFFFFFF;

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

// Products are stored as the tensor cores leave them: each 16 columns in the order 0 1 8 9 2 3 10 11 ...
// This is the column at a position.
__device__ constexpr int product_column(int position) {
  return (position & ~14) | (position & 2) << 2 | (position & 12) >> 1;
}

// Mirrored field by field in library.py.
struct Call {
  // The layer
  const char* trellis;
  const uint16_t* scales;  // fp16 [experts, 3, hidden + width]: suh, then svh
  const Matrix* matrices;  // [experts, 3]
  // The caller's tensors
  const uint16_t* states;  // [tokens, hidden]
  const unsigned* ids;     // int32 or int64 [slots]
  const float* weights;    // [slots]
  void* out;               // [tokens, hidden]
  // Scratch
  Batch* batches;
  uint16_t* order;     // the slots, by expert
  uint16_t* products;  // fp16, not yet rotated back: [slots, splits, 2, width], then [slots, columns]
  uint16_t* inner;     // fp16 [slots, width]: down's input, rotated

  int experts, hidden, width;
  float limit;
  int tokens, top_k;
  int long_ids, states_dtype, out_dtype;
  int batch_count;  // at most; each gets its blocks
  int batch_groups;
  int routed;  // 0: there is no routing kernel, and blocks find their rows themselves

  int splits, split_stages;   // of the inputs of gate and up, among blocks
  int passes;                 // over further columns, by each block of down
  int first_column, columns;  // of down, in this launch

  __host__ __device__ int slots() const { return tokens * top_k; }

  // -1 if the slot's id names no expert.
  __device__ int expert_of(int slot) const {
    const unsigned* id = ids + (slot << long_ids);
    const unsigned low = id[0], high = id[long_ids] * long_ids;  // with no branch, so that loads overlap
    return (low < experts) & !high ? int(low) : -1;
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
  if (shared_bytes > 32 << 10) {  // over 48 KiB, with what the kernel declares, has to be asked for
    const auto error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error) return error;
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = true;
  const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, call);
}
