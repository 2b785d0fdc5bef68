// Sorts the slots by expert and cuts them into batches, in one block.
//
// Atomics decide the order, which therefore varies. Results do not: a row's arithmetic depends only on
// whether its inputs are doubled, and all batches of an expert agree on that.
#include "call.cuh"
#include "ptx.cuh"

namespace {

constexpr int kThreads = 1024;
constexpr int kUnroll = 8;

// Calls visit(slot, expert), with several loads in flight.
template <class Visit>
__device__ void each_slot(const Call& call, Visit visit) {
  for (int first = threadIdx.x; first < call.slots(); first += kUnroll * kThreads) {
    int experts[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      experts[i] = first + i * kThreads < call.slots() ? call.expert_of(first + i * kThreads) : -1;
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      if (experts[i] >= 0) visit(first + i * kThreads, experts[i]);
  }
}

__global__ void __launch_bounds__(kThreads) route(const Call call) {
  extern __shared__ int counts[];
  int* const cursors = counts + call.experts;
  __shared__ int rows_taken, batches_taken;
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) counts[expert] = 0;
  if (threadIdx.x == 0) rows_taken = batches_taken = 0;
  await_previous();
  start_next();
  __syncthreads();
  each_slot(call, [&](int, int expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();

  // Large batches go first, so that the last blocks to run are short.
  for (const bool large : {true, false}) {
    for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
      const int rows = counts[expert], groups = ceil_div(rows, 8);
      if (!rows || (2 * groups > call.batch_groups) != large) continue;
      const int count = ceil_div(groups, call.batch_groups), size = ceil_div(groups, count);
      const int first = cursors[expert] = atomicAdd(&rows_taken, rows);
      Batch* batch = call.batches + atomicAdd(&batches_taken, count);
      for (int done = 0; done < rows; done += 8 * size) {
        const int own = min(8 * size, rows - done);
        *batch++ = {expert, first + done, own, max(ceil_div(own, 8), min(size, kDoubledGroups + 1))};
      }
    }
    __syncthreads();
  }
  for (int index = batches_taken + threadIdx.x; index < call.batch_count; index += kThreads) call.batches[index] = {};
  each_slot(call, [&](int slot, int expert) { call.order[atomicAdd(cursors + expert, 1)] = slot; });
}

}  // namespace

extern "C" cudaError_t launch_route(const Call* call, cudaStream_t stream) {
  return launch(route, 1, kThreads, 2 * call->experts * sizeof(int), *call, stream);
}
