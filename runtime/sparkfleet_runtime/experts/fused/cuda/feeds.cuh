// How weights and input rows reach shared memory ahead of their use.
#pragma once

#include "decode.cuh"
#include "ranges.cuh"
#include "shape.cuh"

// One warp's columns of a trellis, still packed, a stage ahead. No other warp is involved.
class WeightFeed {
 public:
  __device__ WeightFeed(Shared& memory, const char* matrix, int k, int outputs)
      : buffer_(shared_address(memory.weights[threadIdx.x / 32])),
        column_bytes_(2 * k),
        step_bytes_(8 * k * outputs) {
    const int lane = threadIdx.x % 32;  // eight lanes copy a row of tiles
    matrix_ = matrix + (lane / 8 * step_bytes_ / 4 + lane % 8 * 16);
    target_ = buffer_ + lane / 8 * kTileRowBytes + lane % 8 * 16;
  }

  // Says what the next fetches are to get, if anything.
  __device__ void aim(int stage, int column, bool wanted) {
    offset_ = kSteps * stage * step_bytes_ + column * column_bytes_;
    wanted_ = wanted;
  }

  template <int kMostBits = 4>
  __device__ void fetch(int step, int k) const {
    const char* const source = matrix_ + (offset_ + step * step_bytes_);
    const uint32_t target = stream_target(target_ + step * kStepBytes);
#pragma unroll
    for (int i = 0; i < ceil_div(2 * kMostBits * kTiles, 8); ++i) {
      const int chunks = 2 * k * kTiles - 8 * i;  // of 16 bytes, left in the row
      stream_16_async(target + 128 * i, source + 128 * i, wanted_ & (int(threadIdx.x % 8) < chunks));
    }
    commit_copies();
  }

  // Lane 4g + q gets the g-th eighth of the step's q-th row of tiles. The freed buffer is refilled at once.
  template <int K>
  __device__ Strips<K, kTiles> take(int step) const {
    const int lane = threadIdx.x % 32;
    const Strips<K, kTiles> strips(buffer_ + step * kStepBytes + lane % 4 * kTileRowBytes, lane / 4);
    __syncwarp();
    fetch<K>(step, K);
    return strips;
  }

 private:
  const char* matrix_;
  uint32_t buffer_, target_;
  unsigned column_bytes_, step_bytes_, offset_;
  bool wanted_;
};

// A batch's rows in G groups, a stage ahead. Each warp fetches pairs of rows and prepares them in place,
// for all warps to read after the next swap. If `kDivided`, rows of states are divided by their factors.
template <int G, bool kDivided>
class RowFeed {
 public:
  // For one group it is quickest to leave a weight's two terms apart, and to give every input twice.
  static constexpr bool kDoubled = G == 1;

  __device__ RowFeed(Shared& memory, const Call& call, int rows, const uint16_t* suh)
      : input_(reinterpret_cast<const char*>(kIsDown ? call.inner : call.states)),
        suh_(suh),
        memory_(memory),
        bfloat_(call.states_dtype == kBfloat),
        front_(shared_address(memory.rows[0])),
        back_(shared_address(memory.rows[1])) {
    // Few rows keep few warps busy. Blocks pick different ones, or one of an SM's schedulers would lag.
    first_ = (threadIdx.x / 32 + (kDirect ? 0 : blockIdx.y + blockIdx.z)) % kWarps * 2;
    busy_ = kDirect || 8 * G > 4 * kWarps || first_ < rows;
    own_ = first_ * kRowBytes;
    if constexpr (!kDirect) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i)  // rows past the end repeat the last, and their sums are dropped
        sources_[i] = memory.sources[min(own_row(i), rows - 1)] + threadIdx.x % 16 * 16;
    }
  }

  // `again` says whether down will read these rows again soon.
  __device__ void fetch(int stage, bool again) {
    if (!busy_) return;
    const char* const input = input_ + 2 * kBlock * stage;
    if constexpr (!kDirect) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) copy_16_async(own_chunk(i), input + sources_[i]);
    } else {  // which has no registers to spare for the sources
      const uint32_t target = stream_target(own_chunk(0));
      unsigned sources[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) sources[i] = memory_.sources[own_row(i)];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const char* const chunk = input + threadIdx.x % 16 * 16 + (kIsDown ? sources[i] : sources[i] & ~1);
        const bool keep = kIsDown ? again : sources[i] & 1;
        copy_16_async(target + 2 * kWarps * i * kRowBytes, chunk, keep);
        stream_16_async(target + 2 * kWarps * i * kRowBytes, chunk, !keep);
      }
    }
    if constexpr (!kIsDown) {
      const uint32_t* pairs =
          reinterpret_cast<const uint32_t*>(suh_) + (stage * kBlock / 2 + threadIdx.x % 32);
      scales_ = {__ldcg(pairs), __ldcg(pairs + 32)};
    }
  }

  // Down's input comes scaled and rotated.
  __device__ void prepare() const {
    if (!busy_ || (kIsDown && !kDoubled)) return;
    uint4 pairs[kPairs];  // each row as two 8x8 matrices
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = load_matrices<!kIsDown>(own_chunk(i));
    if constexpr (!kIsDown) {
      if (bfloat_ && !kDivided) {
#pragma unroll
        for (uint4& v : pairs) v = {to_half(v.x), to_half(v.y), to_half(v.z), to_half(v.w)};
      }
      const uint2 scales{transpose(scales_.x), transpose(scales_.y)};
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int row = first_ + 2 * kWarps * i;
        const uint2 even = hadamard_(scale({pairs[i].x, pairs[i].y}, scales, row));
        const uint2 odd = hadamard_(scale({pairs[i].z, pairs[i].w}, scales, row + 1));
        pairs[i] = {even.x, even.y, odd.x, odd.y};
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (kDoubled) {
        store_doubled(i, pairs[i]);
      } else {
        store_matrices(own_chunk(i), pairs[i]);
      }
    }
  }

  __device__ void swap() {
    __syncthreads();
    const uint32_t spent = front_;
    front_ = back_;
    back_ = spent;
  }

  // The buffer that the warps have been reading. Nothing else uses it before the next swap.
  __device__ uint32_t front() const { return front_; }

  // For lane 4g + q, 16 bytes of the inputs that the step's q-th row of tiles meets, from the group's row g.
  __device__ uint4 read(int step, int group, int part) const {
    const int lane = threadIdx.x % 32;
    return shared<uint4>(front_ + (8 * group + lane / 4) * kRowBytes + offset(step, lane % 4, part));
  }

 private:
  static constexpr int kRowBytes = row_bytes(kDoubled);
  static constexpr int kPairs = ceil_div(8 * G, 2 * kWarps);
  static_assert((kPairs == 1 ? 8 * G : 2 * kWarps * kPairs) * kRowBytes <= kStageBytes);

  // Plain rows are in their natural order. Doubled ones are arranged to be read with the same strides.
  __device__ static int offset(int step, int tile, int part) {
    return (kDoubled ? 256 : 128) * step + part / 2 * 128 + 32 * tile + part % 2 * 16;
  }

  __device__ int own_row(int pair) const { return first_ + 2 * kWarps * pair + threadIdx.x / 16 % 2; }

  __device__ uint32_t own_rows(int pair) const { return back_ + own_ + 2 * kWarps * pair * kRowBytes; }

  __device__ uint32_t own_chunk(int pair) const {
    return own_rows(pair) + threadIdx.x / 16 % 2 * kRowBytes + threadIdx.x % 16 * 16;
  }

  __device__ void store_doubled(int pair, uint4 matrices) const {
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const uint32_t row = own_rows(pair) + m / 2 * kRowBytes, values = (&matrices.x)[m];
      shared<uint2>(row + offset(m % 2, g / 2, g % 2 * 2 + q / 2) + q % 2 * 8) = {
          __byte_perm(values, 0, 0x1010), __byte_perm(values, 0, 0x3232)};
    }
  }

  // A row whose factor is 1 gets the same bits with kDivided as without, whichever rows share its batch.
  // Large shapes need fewest registers if that is a branch, and small ones if it is not.
  __device__ uint2 scale(uint2 states, uint2 scales, int row) const {
    if constexpr (kDivided && kGroups < 8) {
      const float factor = memory_.factors[row];
      return {divided(states.x, scales.x, factor), divided(states.y, scales.y, factor)};
    } else if constexpr (kDivided) {
      if (const float factor = memory_.factors[row]; factor != 1) {
        const float2 low = scaled_states(states.x, bfloat_, scales.x);
        const float2 high = scaled_states(states.y, bfloat_, scales.y);
        return pack(float4{low.x, low.y, high.x, high.y} * inverse(factor));
      }
      if (bfloat_) states = {to_half(states.x), to_half(states.y)};
    }
    return {times(states.x, scales.x), times(states.y, scales.y)};
  }

  __device__ uint32_t divided(uint32_t states, uint32_t scales, float factor) const {
    const bool rounded = bfloat_ & (factor == 1);
    const float2 values = scaled_states(rounded ? to_half(states) : states, bfloat_ & !rounded, scales);
    return pack(values.x * inverse(factor), values.y * inverse(factor));
  }

  __device__ static uint32_t times(uint32_t a, uint32_t b) {
    return as_bits(__hmul2(as_pair(a), as_pair(b)));
  }

  __device__ static uint32_t to_half(uint32_t bfloats) {
    return pack(__uint_as_float(bfloats << 16), __uint_as_float(bfloats & 0xFFFF0000));
  }

  const char* const input_;
  const uint16_t* const suh_;
  const Shared& memory_;
  const bool bfloat_;
  const InputHadamard hadamard_{};
  uint32_t front_, back_, own_;
  int first_;
  unsigned sources_[kPairs];
  bool busy_;
  uint2 scales_{};
};
