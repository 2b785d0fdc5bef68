// How weights and input rows reach shared memory ahead of their use.
#pragma once

#include "decode.cuh"
#include "hadamard.cuh"
#include "shape.cuh"

// One warp's columns of a trellis, still packed, two steps ahead. No other warp is involved.
class WeightFeed {
 public:
  __device__ WeightFeed(const char* matrix, int k, int outputs, int column, int first_step, int steps,
                        uint32_t buffer)
      : buffer_(buffer), left_(steps) {
    const int lane = threadIdx.x % 32, tile_row = outputs * 2 * k;
    source_ = matrix + int64_t(4 * first_step + lane / 8) * tile_row + column * 2 * k + lane % 8 * 16;
    stride_ = 4 * tile_row;
    target_ = buffer + lane / 8 * kTileRowBytes + lane % 8 * 16;
  }

  __device__ void fetch(int step, int k) {
    if (left_-- <= 0) return;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int remaining = 2 * k * kTiles - 8 * i;  // chunks of 16 bytes; eight lanes copy a row of tiles
      if (remaining >= 8 || int(threadIdx.x % 8) < remaining)
        copy_16_async(target_ + step * kStepBytes + 128 * i, source_ + 128 * i);
    }
    source_ += stride_;
  }

  // Lane 4g + q gets strip g of the step's q-th row of tiles. The freed buffer is refilled at once.
  template <int K>
  __device__ void take(int step, Strip<K> (&strips)[kTiles]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      strips[tile].load(buffer_ + step * kStepBytes + lane % 4 * kTileRowBytes + 32 * K * tile, lane / 4);
    __syncwarp();
    fetch(step, K);
    commit_copies();
  }

  __device__ uint32_t buffer() const { return buffer_; }

 private:
  const char* source_;
  uint32_t buffer_, target_;
  int stride_, left_;
};

// A batch's rows, one stage ahead. Each warp fetches pairs of rows, then prepares them in place for all.
template <int kUsedGroups>
class RowFeed {
 public:
  static constexpr bool kDoubled = kUsedGroups <= kDoubledGroups;
  static constexpr int kRowBytes = row_bytes(kDoubled);

  // `suh` is null if the input has been scaled and rotated already.
  __device__ RowFeed(Shared& memory, int rows, const uint16_t* input, const uint16_t* suh, bool bfloat)
      : memory_(memory), rows_(rows), input_(input), suh_(suh), bfloat_(bfloat) {}

  __device__ void fetch(int stage) {
    if (first_row() >= rows_) return;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int row = first_row() + 2 * kWarps * i + lane / 16;
      if (row < rows_)
        copy_16_async(buffer(stage) + row * kRowBytes + lane % 16 * 16,
                      input_ + (memory_.sources[row] + stage * kBlock + lane % 16 * 8));
    }
    if (suh_) scales_ = load_block(suh_ + stage * kBlock);
  }

  // Rows past the batch's end hold anything. They reach only sums that are never stored.
  __device__ void prepare(int stage) const {
    if (first_row() >= rows_ || !(suh_ || kDoubled)) return;
    const int lane = threadIdx.x % 32;
    const auto row = [&](int i) { return buffer(stage) + (first_row() + i / 2 * 2 * kWarps + i % 2) * kRowBytes; };
    uint2 values[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) values[i] = shared<uint2>(row(i) + 8 * lane);
    if (bfloat_) {
#pragma unroll
      for (uint2& v : values) v = {to_half(v.x), to_half(v.y)};
    }
    if (suh_) {
#pragma unroll
      for (uint2& v : values) v = hadamard_({times(v.x, scales_.x), times(v.y, scales_.y)});
    }
    if (kDoubled) __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const uint2 v = values[i];
      if constexpr (kDoubled) {
        shared<uint4>(row(i) + offset(lane / 16, lane / 4 % 4, lane % 4)) = {
            __byte_perm(v.x, 0, 0x1010), __byte_perm(v.x, 0, 0x3232), __byte_perm(v.y, 0, 0x1010),
            __byte_perm(v.y, 0, 0x3232)};
      } else {
        shared<uint2>(row(i) + 8 * lane) = v;
      }
    }
  }

  // For lane 4g + q, 16 bytes of the inputs that the step's q-th row of tiles meets, from the group's row g.
  __device__ uint4 read(int stage, int step, int group, int part) const {
    const int lane = threadIdx.x % 32;
    return shared<uint4>(buffer(stage) + (8 * group + lane / 4) * kRowBytes + offset(step, lane % 4, part));
  }

 private:
  static constexpr int kPairs = ceil_div(8 * kUsedGroups, 2 * kWarps);
  static_assert(kPairs == 1 || 2 * kWarps * kPairs * kRowBytes <= kStageBytes);

  // Plain rows are in their natural order. Doubled ones are arranged to be read with the same strides.
  __device__ static int offset(int step, int tile, int part) {
    return (kDoubled ? 256 : 128) * step + part / 2 * 128 + 32 * tile + part % 2 * 16;
  }

  __device__ static int first_row() { return threadIdx.x / 32 * 2; }
  __device__ static uint32_t times(uint32_t a, uint32_t b) { return as_bits(__hmul2(as_pair(a), as_pair(b))); }

  __device__ static uint32_t to_half(uint32_t bfloats) {
    return pack(__uint_as_float(bfloats << 16), __uint_as_float(bfloats & 0xFFFF0000));
  }

  __device__ uint32_t buffer(int stage) const { return shared_address(memory_.rows[stage % 2u]); }

  Shared& memory_;
  const int rows_;
  const uint16_t* const input_;
  const uint16_t* const suh_;
  const bool bfloat_;
  const HalfHadamard hadamard_;
  uint2 scales_;
};
