// Single instructions. sm_90 and sm_121 both have all of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

// Registers hold pairs of fp16 numbers as uint32_t.
__device__ inline __half2 as_pair(uint32_t bits) { return *reinterpret_cast<__half2*>(&bits); }
__device__ inline uint32_t as_bits(__half2 pair) { return *reinterpret_cast<uint32_t*>(&pair); }
__device__ inline uint32_t pack(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }
__device__ inline uint2 pack(float4 v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }

__device__ inline uint32_t pack_bfloats(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ inline float2 unpack_bfloats(uint32_t bits) {
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
}

__device__ inline float4 unpack(uint2 bits) {
  const float2 low = __half22float2(as_pair(bits.x)), high = __half22float2(as_pair(bits.y));
  return {low.x, low.y, high.x, high.y};
}

// Every kernel waits before it lets the next one start. So a kernel that has not waited yet may read
// whatever was written two launches ago, but may write nothing.
__device__ inline void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void start_next() { asm volatile("griddepcontrol.launch_dependents;"); }

// Shared memory is addressed by 32-bit offsets, whose constant parts fold into the instructions.
__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline void copy_16_async(uint32_t target, const void* source, bool wanted = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(target),
      "l"(source), "r"(int(wanted))
      : "memory");
}

__device__ inline void copy_8_async(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
}

// The L2 cache gives up first what has been accessed with this policy, and so keeps the rest for longer.
__device__ inline uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Before CUDA 13.4, ptxas makes an illegal instruction of a copy that has a policy if it can split a uniform
// term off its target. This mask changes no address, but hides its terms.
__device__ inline uint32_t stream_target(uint32_t address) {
  asm("and.b32 %0, %0, 0x7FFFFFFF;" : "+r"(address));
  return address;
}

// For what will not be read again soon. `target` must be a stream_target() plus a constant.
__device__ inline void stream_16_async(uint32_t target, const void* source, bool wanted = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0;"
      "@p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3;}" ::"r"(target),
      "l"(source), "r"(int(wanted)), "l"(evict_first())
      : "memory");
}

// `keep` says whether the L2 cache should hold on to the value.
__device__ inline void store_global(uint2* target, uint2 v, bool keep) {
  if (keep) {
    *target = v;
    return;
  }
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(target), "r"(v.x), "r"(v.y),
               "l"(evict_first())
               : "memory");
}

__device__ inline void store_global(float4* target, float4 v, bool keep) {
  if (keep) {
    *target = v;
    return;
  }
  asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(target), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w), "l"(evict_first())
               : "memory");
}

__device__ inline void add_atomically(void* target, float4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w)
               : "memory");
}

// Drops a line of 128 bytes from the L2 cache without writing it to DRAM.
__device__ inline void discard_line(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ inline void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Waits until the other block of a pair has come this far.
__device__ inline void meet_pair() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same, after which each also sees what the other has written.
__device__ inline void sync_pair() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// An address in this block's shared memory, moved to the given block of the pair.
__device__ inline uint32_t in_block(uint32_t address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

__device__ inline void store_in_pair(uint32_t address, uint2 value) {
  asm volatile("st.shared::cluster.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(value.x), "r"(value.y)
               : "memory");
}

__device__ inline void store_in_pair(uint32_t address, float value) {
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Afterwards the whole warp sees all its copies but those of the latest commit.
__device__ inline void await_older_copies() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  __syncwarp();
}

template <class T>
__device__ inline T& shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Four 8x8 matrices of fp16. Lane 8m + r gives the address of row r of matrix m, and lane 4g + q holds
// entries 2q and 2q + 1 of each matrix's row g, or of its column g if transposed.
template <bool kTransposed>
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

__device__ inline void store_matrices(uint32_t address, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m.x),
               "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

__device__ inline uint32_t transpose(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// sum[16x8] += a[16x16] * b[16x8], in fp32. Lane 4g + q holds:
//   a: rows g (x, z) and g + 8 (y, w), at columns 2q and 2q + 1 (x, y) and 8 further on (z, w)
//   b: column g, at rows 2q and 2q + 1 (x) and 8 further on (y)
//   sum: rows g (x, y) and g + 8 (z, w), at columns 2q and 2q + 1
__device__ inline void mma(float4& sum, uint4 a, uint2 b, bool wanted) {
  asm("{.reg .pred p; setp.ne.b32 p, %10, 0; @p mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};}"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(int(wanted)));
}

// a * b, rounded to fp16: rows g (x) and g + 8 (y).
__device__ inline uint2 mma_half(uint4 a, uint2 b) {
  uint2 product;
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%8, %8};"
      : "=r"(product.x), "=r"(product.y)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(0));
  return product;
}

// The same for a[16x8] * b[8x8].
__device__ inline uint2 mma_half(uint2 a, uint32_t b) {
  uint2 product;
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%5, %5};"
      : "=r"(product.x), "=r"(product.y)
      : "r"(a.x), "r"(a.y), "r"(b), "r"(0));
  return product;
}

// (value & mask) ^ flip. The compiler would spend two instructions on two constants.
__device__ inline uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(value) : "r"(mask), "r"(flip));
  return value;
}
