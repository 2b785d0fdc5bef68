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
  int64_t offset;     // of its trellis, in bytes
  int k;              // bits a weight
  float largest_svh;  // in magnitude
};

// Rows of one expert that are multiplied together. A row is a slot: token * top_k + choice.
struct alignas(16) Batch {
  int expert;
  int first;     // index into Call::order
  int rows;      // 0 past the last batch
  short groups;  // of 8 rows; picks the inner loop
  short later;   // the number of batches after this one
};

// Marks an entry of Call::order whose token a nearby batch reads too.
constexpr int kNeededSoon = 1 << 15;

// How a slot's products of down enter the output.
struct alignas(8) Share {
  float weight;   // the routing weight, times the factor by which the slot's row of Call::inner was divided
  float rounder;  // see sums.cu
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
  const float* prescales;  // [tokens]: by which the host has divided the states, or null
  const unsigned* ids;     // int32 or int64 [slots]
  const float* weights;    // [slots]
  void* out;               // [tokens, hidden]
  // Scratch
  Batch* batches;
  uint16_t* order;     // the slots, by expert
  uint16_t* products;  // fp16, not yet rotated back: [slots, splits, 2, width], then [slots, columns]
  uint16_t* inner;     // fp16 [slots, width]: down's input, rotated
  float* factors;      // by which each block of the products of gate and up is too small
  Share* shares;       // [slots]
  // Scratch of the direct shapes, which have no products
  float* sizes;  // [slots, width / 128]: the largest magnitude in each block of inner, before its division
  float* sums;   // [tokens, columns]
  int* places;   // [experts]: the index of each one's middle batch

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

  // How the direct shapes use the L2 cache
  int reuse_batches;  // a row of states is kept if one of the next so many batches needs it
  int warm_batches;   // the rows of inner that a launch's last so many batches touch are kept for the next
  int backwards;      // down takes the batches from last to first, to start where the previous launch ended
  int together;       // so many blocks of down start at once, at most, to share one fetch of their rows

  __host__ __device__ int slots() const { return tokens * top_k; }

  // -1 if the slot's id names no expert.
  __device__ int expert_of(int slot) const {
    const unsigned* id = ids + (slot << long_ids);
    const unsigned low = id[0], high = id[long_ids] * long_ids;  // with no branch, so that loads overlap
    return (low < experts) & !high ? int(low) : -1;
  }

  __device__ int token_of(int slot) const { return unsigned(slot) / unsigned(top_k); }

  __device__ const uint16_t* suh(int expert, int projection) const {
    return scales + int64_t(3 * expert + projection) * (hidden + width);
  }

  __device__ const uint16_t* svh(int expert, int projection) const {
    return suh(expert, projection) + (projection == kDown ? width : hidden);
  }
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A kernel may start before the one ahead of it has ended, and so must call await_previous().
// The blocks of a cluster start together, and can write to each other's shared memory.
inline cudaError_t launch(void (*kernel)(Call), dim3 grid, int threads, int shared_bytes, const Call& call,
                          cudaStream_t stream, dim3 cluster = 1) {
  if (shared_bytes > 32 << 10) {  // over 48 KiB, with what the kernel declares, has to be asked for
    const auto error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error) return error;
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = true;
  attributes[1].val.clusterDim = {cluster.x, cluster.y, 1};
  const unsigned count = cluster.x * cluster.y > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), stream, attributes, count};
  return cudaLaunchKernelEx(&config, kernel, call);
}
