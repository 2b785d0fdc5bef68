// Which rows a block of project.cu multiplies, and where each comes from and goes to.
#pragma once

#include "shape.cuh"

__device__ inline void add_row(const Call& call, Shared& memory, int row, int slot, bool keep = false) {
  const int token = call.token_of(slot);
  memory.sources[row] = 2 * (kIsDown ? slot * call.width : token * call.hidden) + keep;
  if constexpr (kDirect) {
    memory.targets[row] = kIsDown ? 4 * token * call.columns : 2 * slot * call.width;
  } else {
    memory.targets[row] = 2 * slot * (kIsDown ? call.columns : 2 * call.splits * call.width);
  }
  if (!kIsDown) memory.factors[row] = 1;
}

// A warp sees all of up to 32 slots at once. Batch i is led by slot i, or is empty.
__device__ inline Batch find_batch(const Call& call, Shared& memory, int leader) {
  const int lane = threadIdx.x % 32, own = lane < call.slots() ? call.expert_of(lane) : -1;
  const int expert = __shfl_sync(kAllLanes, own, leader);
  const unsigned peers = __ballot_sync(kAllLanes, own == expert);
  const int earlier = __popc(peers & ((1u << leader) - 1));
  if (expert < 0 || earlier % kRows) return {};
  const int rows = min(kRows, __popc(peers) - earlier), row = __popc(peers & ((1u << lane) - 1)) - earlier;
  if (threadIdx.x < 32 && own == expert && row >= 0 && row < rows) add_row(call, memory, row, lane);
  return {expert, 0, rows, short(ceil_div(rows, 8))};
}

// Lists a routed batch, and returns this thread's slot. Rows past the end repeat the last.
__device__ inline int add_rows(const Call& call, Shared& memory, const Batch& batch) {
  static_assert(kRows <= kThreads);
  if (threadIdx.x >= (kDirect ? kRows : batch.rows)) return -1;
  const int entry = call.order[batch.first + min(int(threadIdx.x), batch.rows - 1)];
  const int slot = entry & ~kNeededSoon;
  add_row(call, memory, threadIdx.x, slot, kDirect && !kIsDown && entry & kNeededSoon);
  return slot;
}
