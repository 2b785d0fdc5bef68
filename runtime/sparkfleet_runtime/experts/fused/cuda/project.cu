// Multiplies batches of rows by their experts' matrices, which are decoded in registers as they stream by.
//
// A block takes one batch and kColumns outputs at a time. Weights are the tensor cores' 16x16 operand and
// rows their 8-wide one, so a lone token wastes little.
#include <numeric>

#include "endings.cuh"
#include "feeds.cuh"
#include "rows.cuh"

namespace {

// Loops are unrolled for each number of groups. To keep the build short, a large shape has only the even
// ones, whose last group is optional.
constexpr bool kEvenOnly = kGroups >= 8;

template <int K, int G, bool kDivided>
__device__ __forceinline__ void multiply_step(float4 (&sums)[G][kTiles], const WeightFeed& weights,
                                              const RowFeed<G, kDivided>& rows, int step, int groups) {
  constexpr bool kDoubled = RowFeed<G, kDivided>::kDoubled;
  constexpr int kParts = kDoubled ? 4 : 2;  // of 16 bytes, in which a lane reads its inputs
  constexpr int kTogether = 8 / kTiles;     // groups whose inputs are held at once
  const auto strips = weights.take<K>(step);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    uint4 operands[2 * kTiles];
#pragma unroll
    for (int first = 0; first < G; first += kTogether) {
      uint4 inputs[kTogether];
#pragma unroll
      for (int group = first; group < min(first + kTogether, G); ++group)
        inputs[group - first] = rows.read(step, group, part);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int strip = i / 2, row = (2 * part + i % 2) * 8 / kParts;
        if (first == 0)
          operands[i] = kDoubled ? strips.terms(strip, row)
                                 : strips.template weights<(kGroups < kMostGroups)>(strip, row);
#pragma unroll
        for (int group = first; group < min(first + kTogether, G); ++group) {
          const uint4 both = inputs[group - first];
          mma(sums[group][strip], operands[i], i % 2 ? uint2{both.z, both.w} : uint2{both.x, both.y},
              !kEvenOnly || G <= 2 || group < G - 1 || groups == G);
        }
      }
    }
  }
}

// One pass over the inputs. Its last stage fetches for the next pass, if there is one.
template <int K, int G, bool kDivided>
__device__ __forceinline__ void multiply_pass(float4 (&sums)[G][kTiles], WeightFeed& weights,
                                              RowFeed<G, kDivided>& rows, const Task& task, int column) {
  // Rows are prepared after the first step or the second. Where a scheduler has only two warps, they differ,
  // so that one multiplies while the other prepares.
  const bool early = kGroups <= 2 || (kGroups == kMostGroups && !kIsDown && threadIdx.x / 128 % 2);
#pragma unroll 1
  for (int stage = task.first_stage; stage < task.end_stage; ++stage) {
    const bool last = stage + 1 == task.end_stage;
    const int next_stage = last ? task.first_stage : stage + 1;
    const int next_column = kPasses && last ? column + kColumns : column;
    const bool more = kPasses ? next_column < task.end_column : !last;
    weights.aim(next_stage, task.warp_column(next_column), more);
    rows.swap();
    if (more) rows.fetch(next_stage, task.reads_again(next_column));
    if (early) commit_copies();
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      multiply_step<K>(sums, weights, rows, step, task.groups);
      await_older_copies();
      if (more && step == !early) rows.prepare();
    }
  }
}

__device__ WeightFeed start_weights(const Call& call, const Task& task, Shared& memory) {
  WeightFeed weights(memory, task.trellis, task.k, kIsDown ? call.hidden : call.width);
  weights.aim(task.first_stage, task.warp_column(task.first_column), true);
  for (int step = 0; step < kSteps; ++step) weights.fetch(step, task.k);
  return weights;
}

// Runs the loops that are unrolled for the fewest groups that cover the batch. Returns false if the rows
// were not divided and some need to be.
template <int G = 1, bool kDivided = false>
__device__ __forceinline__ bool multiply(const Call& call, const Task& task, WeightFeed& weights,
                                         Shared& memory) {
  if constexpr (G < kGroups) {
    if (task.groups > G) return multiply<G + (kEvenOnly && G > 1 ? 2 : 1)>(call, task, weights, memory);
  }
  RowFeed<G, kDivided> rows(memory, call, task.rows, task.suh);
  rows.fetch(task.first_stage, task.reads_again(task.first_column));
  commit_copies();
  commit_copies();  // so that the wait covers the above
  await_older_copies();
  rows.prepare();
  int column = task.first_column;
  do {
    float4 sums[G][kTiles] = {};
    if (task.k == 2) {
      multiply_pass<2>(sums, weights, rows, task, column);
    } else if (task.k == 3) {
      multiply_pass<3>(sums, weights, rows, task, column);
    } else {
      multiply_pass<4>(sums, weights, rows, task, column);
    }
    if constexpr (!kDirect) store_products(sums, task, memory, column);
    if constexpr (!kIsDown && !kDivided) {
      if (find_outliers(sums, task, memory)) return false;
    }
    if constexpr (kDirect && kIsDown) add_to_sums(sums, call, task, memory, column, rows.front());
    if constexpr (kDirect && !kIsDown) trade_products(sums, memory);
    column += kColumns;
  } while (kPasses && column < task.end_column);
  return true;
}

__device__ Task task_of(const Call& call, const Batch& batch) {
  const int projection = kIsDown ? kDown : blockIdx.y % 2;
  const Matrix matrix = call.matrices[3 * batch.expert + projection];
  Task task{.expert = batch.expert, .rows = batch.rows, .groups = batch.groups, .k = matrix.k};
  task.trellis = call.trellis + matrix.offset;
  if constexpr (kIsDown) {
    task.end_stage = call.width / kBlock;
    task.columns = call.columns;
    task.first_column = blockIdx.x * call.passes * kColumns;
    task.end_column = min(task.first_column + call.passes * kColumns, call.columns);
    task.output = call.products;
    task.trellis += call.first_column * 2 * task.k;
  } else {
    task.first_stage = blockIdx.y / 2 * call.split_stages;
    task.end_stage = min(task.first_stage + call.split_stages, call.hidden / kBlock);
    task.columns = call.width;
    task.first_column = blockIdx.x * kColumns;
    task.suh = call.suh(batch.expert, projection);
    task.output = call.products + blockIdx.y * call.width;
  }
  return task;
}

__device__ __forceinline__ void multiply_divided(const Call& call, Shared& memory) {
  const Task task = memory.task;
  WeightFeed weights = start_weights(call, task, memory);
  measure_outliers(call, task, memory);
  multiply<kGroups, true>(call, task, weights, memory);
  if constexpr (!kDirect) store_factors<true>(call, task, memory);
}

__global__ void __launch_bounds__(kThreads, kBlocks) project(const __grid_constant__ Call call) {
  extern __shared__ Shared dynamic[];
  Shared& memory = dynamic[0];
  // Down's routing is old news, so it fetches its first weights while its input is still being computed.
  if (!kIsDown) await_previous();
  const bool routed = kDirect || call.routed, backwards = kDirect && kIsDown && call.backwards;
  const int index = backwards ? gridDim.z - 1 - blockIdx.z : blockIdx.z;
  const Batch batch = routed ? call.batches[index] : find_batch(call, memory, index);
  if (!batch.rows) return await_previous();

  Task task = task_of(call, batch);
  task.keep = (backwards ? index : batch.later) < call.warm_batches;
  const int slot = routed ? add_rows(call, memory, batch) : -1;
  WeightFeed weights = start_weights(call, task, memory);
  if (!kIsDown && threadIdx.x == 0) memory.task = task;
  if constexpr (kDirect) prefetch_scales(call, task);
  await_previous();
  start_next();
  if (kDirect && kIsDown && slot >= 0)
    copy_8_async(shared_address(memory.shares + threadIdx.x), call.shares + slot);
  __syncthreads();
  if constexpr (!kDirect && !kIsDown) store_factors<false>(call, task, memory);
  const bool done = multiply(call, task, weights, memory);
  if constexpr (!kIsDown) {
    if (!done) multiply_divided(call, memory);
    if constexpr (kDirect) activate_in_pair(call, memory);
  }
}

}  // namespace

extern "C" cudaError_t NAME(const Call* call, cudaStream_t stream) {
  const dim3 grid = kIsDown ? dim3(ceil_div(call->columns, call->passes * kColumns), 1, call->batch_count)
                            : dim3(ceil_div(call->width, kColumns), 2 * call->splits, call->batch_count);
  const dim3 cluster = !kDirect ? dim3(1) : kIsDown ? dim3(std::gcd(grid.x, call->together)) : dim3(1, 2);
  return launch(project, grid, kThreads, sizeof(Shared), *call, stream, cluster);
}
