// What a block of project.cu does with its finished products.
#pragma once

#include "outliers.cuh"
#include "swiglu.cuh"

// Lane 4g + q holds the g-th eighth of the warp's columns, for rows 2q and 2q + 1 of each group. A piece is
// its part of one row, in fp16 and in the order of Call::products.
struct alignas(4 * kTiles) Piece {
  uint32_t pairs[kTiles];
};

struct Pieces {
  Piece even, odd;

  Pieces() = default;

  __device__ explicit Pieces(const float4 (&sums)[kTiles]) {
#pragma unroll
    for (int strip = 0; strip < kTiles; strip += 2) {
      const float4 a = sums[strip], b = sums[strip + 1];
      even.pairs[strip] = pack(a.x, b.x), even.pairs[strip + 1] = pack(a.z, b.z);
      odd.pairs[strip] = pack(a.y, b.y), odd.pairs[strip + 1] = pack(a.w, b.w);
    }
  }
};

template <int G>
__device__ __forceinline__ void store_products(const float4 (&sums)[G][kTiles], const Task& task,
                                               const Shared& memory, int column) {
  column += threadIdx.x / 4 * 2 * kTiles;
  if (column >= task.columns) return;
  char* const output = reinterpret_cast<char*>(task.output + column);
#pragma unroll
  for (int group = 0; group < G; ++group) {
    const Pieces pieces(sums[group]);
    const int row = 8 * group + threadIdx.x % 4 * 2;
    const uint2 targets = shared<uint2>(shared_address(memory.targets + row));
    if (row < task.rows) *reinterpret_cast<Piece*>(output + targets.x) = pieces.even;
    if (row + 1 < task.rows) *reinterpret_cast<Piece*>(output + targets.y) = pieces.odd;
  }
}

// Beside the products of gate or up, one for each Hadamard block.
template <bool kDivided>
__device__ void store_factors(const Call& call, const Task& task, const Shared& memory) {
  constexpr int kEach = ceil_div(kColumns, kBlock);
  const int row = threadIdx.x / kEach, column = task.first_column + threadIdx.x % kEach * kBlock;
  static_assert(kIsDown || kRows * kEach <= kThreads);
  if (row >= task.rows || column >= call.width) return;
  const unsigned entry = memory.targets[row] / 2 + blockIdx.y * call.width + column;
  call.factors[entry / kBlock] = prescale(call, memory, row) * (kDivided ? memory.factors[row] : 1);
}

// In a direct shape each Hadamard block of columns is spread over four warps. Their products meet in
// a spent buffer of rows, from which each warp then takes whole rows, several at a time to hide latencies.
constexpr int kStagedBytes = row_bytes(false);
constexpr int kRowsAtOnce = 4;

__device__ inline int own_block() { return threadIdx.x / 128; }

// Of this lane's even piece of the first group.
__device__ inline uint32_t staged_offset() {
  return threadIdx.x % 4 * 2 * kStagedBytes + threadIdx.x % 128 / 4 * sizeof(Piece);
}

__device__ inline uint2 staged_row(uint32_t buffer, int row) {
  return shared<uint2>(buffer + row * kStagedBytes + threadIdx.x % 32 * 8);
}

// Gate and up run as a pair of blocks. Afterwards the first holds both products for the first 128 columns,
// and the second both for the others.
template <int G>
__device__ __forceinline__ void trade_products(const float4 (&sums)[G][kTiles], Shared& memory) {
  const uint32_t target = in_block(shared_address(memory.rows[blockIdx.y]) + staged_offset(), own_block());
  meet_pair();
#pragma unroll
  for (int group = 0; group < G; ++group) {
    const Pieces pieces(sums[group]);
    store_in_pair(target + 8 * group * kStagedBytes, {pieces.even.pairs[0], pieces.even.pairs[1]});
    store_in_pair(target + (8 * group + 1) * kStagedBytes, {pieces.odd.pairs[0], pieces.odd.pairs[1]});
  }
}

// Does the work of activate.cu on the traded products.
__device__ inline void activate_in_pair(const Call& call, Shared& memory) {
  const Task task = memory.task;
  const int wanted = task.first_column + blockIdx.y * kBlock;
  const int column = min(wanted, call.width - kBlock);
  const uint2 gate_svh = load_block(call.svh(task.expert, kGate) + column);
  const uint2 up_svh = load_block(call.svh(task.expert, kUp) + column);
  const uint2 down_suh = load_block(call.suh(task.expert, kDown) + column);
  // Each half of the block writes to one block of the pair.
  if (const int row = threadIdx.x % 128; row < task.rows) {
    // Both the input's Hadamard transform and the output's have lacked their scale.
    const float factor = 2 * prescale(call, memory, row) * memory.factors[row];
    store_in_pair(in_block(shared_address(&memory.traded_factors[blockIdx.y][row]), own_block()), factor);
  }
  sync_pair();
  if (column != wanted) return;
  const OutputHadamard rotate, rotate_plain(true);
  const float4 down_scales = unpack(down_suh) * kMissingScale;
  char* const inner = reinterpret_cast<char*>(call.inner + column + threadIdx.x % 32 * 4);
#pragma unroll 1
  for (int first = threadIdx.x / 32 * kRowsAtOnce; first < task.rows; first += kWarps * kRowsAtOnce) {
    float4 values[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = min(first + i, task.rows - 1);
      const auto product = [&](Projection projection, uint2 svh) {
        const uint2 rotated = rotate(staged_row(shared_address(memory.rows[projection]), row));
        return unpack(rotated) * unpack(svh) * memory.traded_factors[projection][row];
      };
      values[i] = swiglu(product(kGate, gate_svh), product(kUp, up_svh), call.limit) * down_scales;
    }
    InnerBlock blocks[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      blocks[i] = inner_block(call, values[i]);
      blocks[i].values = rotate_plain(blocks[i].values);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (first + i >= task.rows) break;
      const unsigned target = memory.targets[first + i];
      store_global(reinterpret_cast<uint2*>(inner + target), blocks[i].values, task.keep);
      if (threadIdx.x % 32 == 0) call.sizes[(target / 2 + column) / kBlock] = blocks[i].size;
    }
  }
}

// So that a direct shape's ending does not wait for DRAM.
__device__ inline void prefetch_scales(const Call& call, const Task& task) {
  const int column = task.first_column + threadIdx.x * 16;
  if constexpr (kIsDown) {
    if (column < task.end_column) prefetch(call.svh(task.expert, kDown) + call.first_column + column);
  } else if (column < min(task.first_column + kColumns, call.width)) {
    prefetch(call.svh(task.expert, blockIdx.y) + column);
    prefetch(call.suh(task.expert, kDown) + column);
  }
}

// Rounds weight * value to a multiple of the token's quantum. See sums.cu.
__device__ inline float rounded_term(float value, Share share) {
  return __fsub_rn(__fmaf_rn(value, share.weight, share.rounder), share.rounder);
}

// Rotates down's products back, and adds them to their tokens' sums.
template <int G>
__device__ __forceinline__ void add_to_sums(const float4 (&sums)[G][kTiles], const Call& call,
                                            const Task& task, Shared& memory, int column, uint32_t buffer) {
  Pieces pieces[G];
#pragma unroll
  for (int group = 0; group < G; ++group) pieces[group] = Pieces(sums[group]);
  const OutputHadamard rotate;
#pragma unroll 1
  for (int block = 0; block < kColumns / kBlock && column < task.columns; ++block, column += kBlock) {
    const uint2 packed_svh = load_block(call.svh(task.expert, kDown) + call.first_column + column);
    __syncthreads();
    if (block == own_block()) {
#pragma unroll
      for (int group = 0; group < G; ++group) {
        shared<Piece>(buffer + staged_offset() + 8 * group * kStagedBytes) = pieces[group].even;
        shared<Piece>(buffer + staged_offset() + (8 * group + 1) * kStagedBytes) = pieces[group].odd;
      }
    }
    __syncthreads();
    const float4 svh = unpack(packed_svh) * kMissingScale;
    char* const output = reinterpret_cast<char*>(call.sums + column + threadIdx.x % 32 * 4);
#pragma unroll 1
    for (int first = threadIdx.x / 32 * kRowsAtOnce; first < task.rows; first += kWarps * kRowsAtOnce) {
      float4 terms[kRowsAtOnce];
      const uint4 targets = shared<uint4>(shared_address(memory.targets + first));
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const float4 v = unpack(rotate(staged_row(buffer, first + i))) * svh;
        const Share share = memory.shares[first + i];
        terms[i] = {rounded_term(v.x, share), rounded_term(v.y, share), rounded_term(v.z, share),
                    rounded_term(v.w, share)};
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i)
        if (first + i < task.rows) add_atomically(output + (&targets.x)[i], terms[i]);
    }
  }
}
