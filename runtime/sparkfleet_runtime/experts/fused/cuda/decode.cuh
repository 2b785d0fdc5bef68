// Trellis bits to weights (mcg codebook). trellis.py says the same in plain torch.
//
// Decoding bounds the whole layer, and an SM has two integer pipes of equal rate: one shifts, masks and
// permutes, the other multiplies. States are therefore cut out partly by dot products, to fill both.
#pragma once

#include "ptx.cuh"

#ifndef IDP
#define IDP 1
#endif

// The 32 weights of a 16x16 tile's columns g and g + 8, which are K words of its ring of bits.
template <int K>
class Strip {
 public:
  // `tile` is in shared memory.
  __device__ void load(uint32_t tile, int g) {
    const uint32_t own = tile + 4 * K * g;
    if constexpr (K == 4) {
      const uint4 w = shared<uint4>(own);
      words_[3] = w.x, words_[2] = w.y, words_[1] = w.z, words_[0] = w.w;
    } else if constexpr (K == 2) {
      const uint2 w = shared<uint2>(own);
      words_[1] = w.x, words_[0] = w.y;
    } else {
#pragma unroll
      for (int i = 0; i < K; ++i) words_[K - 1 - i] = shared<uint32_t>(own + 4 * i);
    }
    words_[K] = shared<uint32_t>(tile + 4 * K * (g ? g : 8) - 4);
  }

  // Two fp16 numbers whose sum is the weight at this row of column g + 8 * side.
  __device__ uint32_t terms(int row, int side) const {
    const int position = row % 8 / 2 * 8 + side * 4 + row / 8 * 2 + row % 2;
    return mask_and_flip(state((31 - position) * K) * 0xCBAC1FED, 0x8FFF8FFF, 0x3B603B60);
  }

  // The weights at this row and the next.
  __device__ uint32_t pair(int row, int side) const {
    const uint32_t a = terms(row, side), b = terms(row + 1, side);
#if PAIR == 1
    const __half2 x = as_pair(a), y = as_pair(b);
    return as_bits(__halves2half2(__hadd(x.x, x.y), __hadd(y.x, y.y)));
#else
    return as_bits(__hadd2(as_pair(__byte_perm(a, b, 0x5410)), as_pair(__byte_perm(a, b, 0x7632))));
#endif
  }

 private:
  // All arguments below are constants once loops are unrolled, and equal windows are computed once.
  __device__ uint32_t window(int bit) const {
    const int word = bit / 32;
    return bit % 32 ? __funnelshift_r(words_[word], word < K ? words_[word + 1] : 0, bit % 32) : words_[word];
  }

#if IDP
  __device__ static uint32_t low(uint32_t word) { return __dp2a_lo(word, 0x0001u, 0u); }
  __device__ static uint32_t high(uint32_t word) { return __dp2a_lo(word, 0x0100u, 0u); }
#else
  __device__ static uint32_t low(uint32_t word) { return word & 0xFFFF; }
  __device__ static uint32_t high(uint32_t word) { return word >> 16; }
#endif

  // The 16 bits from `bit` up. At an even K states lie whole bytes apart, so four share a window.
  __device__ uint32_t state(int bit) const {
    const int byte = bit % 32 / 8, base = bit - 8 * byte;
    if (K % 2 && (bit % 8 || byte == 3)) return low(window(bit));
    if (byte == 0) return low(window(base));
    if (byte == 1) return __byte_perm(window(base), 0, 0x4421);
    if (byte == 2) return high(window(base));
    if (base / 32 == K - 1) return low(window(bit));
    return __byte_perm(high(window(base)), window(base + 32), 0x3241);
  }

  uint32_t words_[K + 1];  // one number, lowest word first; on top the word that precedes the strip
};
