// Trellis bits to weights (mcg codebook). trellis.py says the same in plain torch.
//
// On an H100 decoding bounds the whole layer, and an SM has two integer pipes of equal rate: one shifts,
// masks and permutes, the other multiplies. States are therefore cut out partly by dot products, to fill
// both.
#pragma once

#include <type_traits>

#include "ptx.cuh"

// A strip is the 32 weights of a 16x16 tile's columns c and c + 8, which are K words of its ring of bits.
// This holds N neighbouring strips of one tile.
template <int K, int N>
class Strips {
 public:
  // Strips N * index onwards, of a row of tiles in shared memory.
  __device__ Strips(uint32_t tiles, int index) {
    const uint32_t own = tiles + 4 * kWords * index;
    using Piece = std::conditional_t<kWords % 4 == 0, uint4, uint2>;
    constexpr int kPieceWords = sizeof(Piece) / 4;
#pragma unroll
    for (int first = 0; first < kWords; first += kPieceWords) {
      const Piece piece = shared<Piece>(own + 4 * first);
#pragma unroll
      for (int i = 0; i < kPieceWords; ++i) words_[kWords - 1 - first - i] = (&piece.x)[i];
    }
    words_[kWords] = shared<uint32_t>(own - 4 + (N * index % 8 ? 0 : 32 * K));
  }

  // For the tensor cores: the weights of this row and the next, each as two terms that must be added.
  __device__ uint4 terms(int strip, int row) const {
    return {hashed(strip, row, 0), hashed(strip, row, 1), hashed(strip, row + 1, 0),
            hashed(strip, row + 1, 1)};
  }

  // The same, but four rows of finished weights. The tensor cores are quickest to add the terms, unless
  // they are busy.
  template <bool kOnTensorCores>
  __device__ uint4 weights(int strip, int row) const {
    const uint2 low = add<kOnTensorCores>(terms(strip, row)),
                high = add<kOnTensorCores>(terms(strip, row + 2));
    return {low.x, low.y, high.x, high.y};
  }

 private:
  static constexpr int kWords = K * N;

  template <bool kOnTensorCores>
  __device__ static uint2 add(uint4 terms) {
    if constexpr (kOnTensorCores) {
      constexpr uint32_t kOnes = 0x3C003C00;
      const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
      return mma_half(terms, {g == 2 * q ? kOnes : 0, g == 2 * q + 1 ? kOnes : 0});
    }
    const auto sums = [](uint32_t a, uint32_t b) {
      return as_bits(__hadd2(as_pair(__byte_perm(a, b, 0x5410)), as_pair(__byte_perm(a, b, 0x7632))));
    };
    return {sums(terms.x, terms.z), sums(terms.y, terms.w)};
  }

  __device__ uint32_t hashed(int strip, int row, int side) const {
    const int position = 32 * strip + row % 8 / 2 * 8 + side * 4 + row / 8 * 2 + row % 2;
    return mask_and_flip(state((32 * N - 1 - position) * K) * 0xCBAC1FED, 0x8FFF8FFF, 0x3B603B60);
  }

  // All arguments below are constants once loops are unrolled, and equal windows are computed once.
  __device__ uint32_t window(int bit) const {
    return bit % 32 ? __funnelshift_r(words_[bit / 32], words_[bit / 32 + 1], bit % 32) : words_[bit / 32];
  }

  __device__ static uint32_t low(uint32_t word) { return __dp2a_lo(word, 0x0001u, 0u); }
  __device__ static uint32_t high(uint32_t word) { return __dp2a_lo(word, 0x0100u, 0u); }

  // The 16 bits from `bit` up. At an even K states lie whole bytes apart, so four share a window.
  __device__ uint32_t state(int bit) const {
    const int byte = bit % 32 / 8, base = bit - 8 * byte;
    if (K % 2 && (bit % 8 || byte == 3)) return low(window(bit));
    if (byte == 0) return low(window(base));
    if (byte == 1) return __byte_perm(window(base), 0, 0x4421);
    if (byte == 2) return high(window(base));
    if (base / 32 % K == K - 1) return low(window(bit));
    return __byte_perm(high(window(base)), window(base + 32), 0x3241);
  }

  uint32_t words_[kWords + 1];  // one number, lowest word first; on top the word that precedes it in the ring
};
