// Sorts the slots by expert and cuts them into batches, in one block.
//
// Atomics decide the order, which therefore varies. Results do not: a row's arithmetic depends only on
// whether its batch counts as one group or as more, and all batches of an expert agree on that.
#include "call.cuh"
#include "ptx.cuh"

namespace {

constexpr int kThreads = 1024;
constexpr int kUnroll = 8;

// An expert's rows as the fewest batches, of about equal size.
struct Cut {
  int count, size;  // in groups

  __device__ Cut(int rows, int most_groups)
      : count(ceil_div(rows, 8 * most_groups)), size(ceil_div(rows, 8 * max(count, 1))) {}
};

// Calls visit(slot, expert), with several loads in flight.
template <class Visit>
__device__ void each_slot(const Call& call, Visit visit) {
  for (int first = threadIdx.x; first < call.slots(); first += kUnroll * kThreads) {
    int experts[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      experts[i] = call.expert_of(min(first + i * kThreads, call.slots() - 1));
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      if (experts[i] >= 0 && first + i * kThreads < call.slots()) visit(first + i * kThreads, experts[i]);
  }
}

__global__ void __launch_bounds__(kThreads) route(const Call call) {
  extern __shared__ int counts[];
  int* const cursors = counts + call.experts;
  uint16_t* const order = reinterpret_cast<uint16_t*>(cursors + call.experts);  // scattered here, not to DRAM
  __shared__ int rows_taken, of_size[kMostGroups + 1], listed[kMostGroups + 1];
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) counts[expert] = 0;
  if (threadIdx.x <= kMostGroups) of_size[threadIdx.x] = listed[threadIdx.x] = 0;
  if (threadIdx.x == 0) rows_taken = 0;
  await_previous();
  start_next();
  __syncthreads();
  each_slot(call, [&](int, int expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();

  // Batches are listed by size, largest first, so that the last blocks to run are short.
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
    const Cut cut(counts[expert], call.batch_groups);
    if (!cut.count) continue;
    atomicAdd(of_size + cut.size, cut.count);
    cursors[expert] = atomicAdd(&rows_taken, counts[expert]);
  }
  __syncthreads();
  const auto larger_than = [&](int size) {
    int larger = 0;
    for (int other = size + 1; other <= call.batch_groups; ++other) larger += of_size[other];
    return larger;
  };
  const int count = larger_than(0);
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
    const int rows = counts[expert];
    const Cut cut(rows, call.batch_groups);
    if (!cut.count) continue;
    int index = larger_than(cut.size) + atomicAdd(listed + cut.size, cut.count);
    if (call.places) call.places[expert] = index + cut.count / 2;
    for (int done = 0; done < rows; done += 8 * cut.size, ++index) {
      const int own = min(8 * cut.size, rows - done);
      const short groups = max(ceil_div(own, 8), min(cut.size, 2));
      call.batches[index] = {expert, cursors[expert] + done, own, groups, short(count - 1 - index)};
    }
  }
  for (int index = count + threadIdx.x; index < call.batch_count; index += kThreads) call.batches[index] = {};
  __syncthreads();

  each_slot(call, [&](int slot, int expert) { order[atomicAdd(cursors + expert, 1)] = slot; });
  __syncthreads();
  for (int row = threadIdx.x; row < rows_taken; row += kThreads) call.order[row] = order[row];
}

// The states of a long call outgrow the L2 cache, which should keep the rows that are needed soonest. A block
// takes one batch.
__global__ void __launch_bounds__(8 * kMostGroups) mark_reuse(const Call call) {
  await_previous();
  start_next();
  const Batch batch = call.batches[blockIdx.x];
  if (threadIdx.x >= batch.rows) return;
  const int slot = call.order[batch.first + threadIdx.x], first = call.token_of(slot) * call.top_k;
  bool soon = false;
#pragma unroll kUnroll
  for (int other = first; other < first + call.top_k; ++other) {
    const int expert = call.expert_of(other);
    const int ahead = call.places[expert < 0 ? batch.expert : expert] - int(blockIdx.x);
    soon |= expert >= 0 && expert != batch.expert && ahead >= 0 && ahead <= call.reuse_batches;
  }
  if (soon) call.order[batch.first + threadIdx.x] = slot | kNeededSoon;
}

}  // namespace

extern "C" cudaError_t launch_mark_reuse(const Call* call, cudaStream_t stream) {
  return launch(mark_reuse, call->batch_count, 8 * kMostGroups, 0, *call, stream);
}

extern "C" cudaError_t launch_route(const Call* call, cudaStream_t stream) {
  return launch(route, 1, kThreads, 2 * call->experts * sizeof(int) + call->slots() * sizeof(uint16_t), *call,
                stream);
}
