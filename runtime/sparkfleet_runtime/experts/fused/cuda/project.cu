// Multiplies batches of rows by their experts' matrices, which are decoded in registers as they stream by.
//
// A block takes one batch and kColumns outputs at a time. Weights are the tensor cores' 16x16 operand and
// rows their 8-wide one, so a lone token wastes little.
#include "feeds.cuh"

namespace {

// What a block has to do. Stages count Hadamard blocks of inputs.
struct Task {
  int rows, groups, k;
  int first_stage, end_stage;
  int first_column, end_column, columns;
  const uint16_t* suh;
  uint16_t* output;

  // A warp whose columns lie past the matrix's repeats the last ones.
  __device__ int warp_column(int column) const {
    return min(column + int(threadIdx.x / 32) * kWarpColumns, columns - kWarpColumns);
  }
};

// Loops are unrolled for each number of groups. To keep the build short, a large shape has only the even
// ones, whose last group is optional.
constexpr bool kEvenOnly = kGroups >= 8;

template <int K, int G>
__device__ __forceinline__ void multiply_step(float4 (&sums)[G][kTiles], const WeightFeed& weights,
                                              const RowFeed<G>& rows, int step, int groups) {
  constexpr bool kDoubled = RowFeed<G>::kDoubled;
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
template <int K, int G>
__device__ __forceinline__ void multiply_pass(float4 (&sums)[G][kTiles], WeightFeed& weights,
                                              RowFeed<G>& rows, const Task& task, int column) {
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
    if (more) rows.fetch(next_stage);
    if (early) commit_copies();
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      multiply_step<K>(sums, weights, rows, step, task.groups);
      await_older_copies();
      if (more && step == !early) rows.prepare();
    }
  }
}

// Lane 4g + q holds the g-th eighth of the warp's columns, for rows 2q and 2q + 1 of each group.
template <int G>
__device__ __forceinline__ void store(const float4 (&sums)[G][kTiles], const Shared& memory, const Task& task,
                                      int column) {
  struct alignas(4 * kTiles) Piece {
    uint32_t pairs[kTiles];
  };
  column += threadIdx.x / 4 * 2 * kTiles;
  if (column >= task.columns) return;
  char* const output = reinterpret_cast<char*>(task.output + column);
#pragma unroll
  for (int group = 0; group < G; ++group) {
    Piece even, odd;
#pragma unroll
    for (int strip = 0; strip < kTiles; strip += 2) {
      const float4 a = sums[group][strip], b = sums[group][strip + 1];
      even.pairs[strip] = pack(a.x, b.x), even.pairs[strip + 1] = pack(a.z, b.z);
      odd.pairs[strip] = pack(a.y, b.y), odd.pairs[strip + 1] = pack(a.w, b.w);
    }
    const int row = 8 * group + threadIdx.x % 4 * 2;
    const uint2 targets = shared<uint2>(shared_address(memory.targets + row));
    if (row < task.rows) *reinterpret_cast<Piece*>(output + targets.x) = even;
    if (row + 1 < task.rows) *reinterpret_cast<Piece*>(output + targets.y) = odd;
  }
}

// Runs the loops that are unrolled for the fewest groups that cover the batch.
template <int G = 1>
__device__ __forceinline__ void multiply(const Call& call, const Task& task, WeightFeed& weights,
                                         Shared& memory) {
  if constexpr (G < kGroups) {
    if (task.groups > G) return multiply<G + (kEvenOnly && G > 1 ? 2 : 1)>(call, task, weights, memory);
  }
  RowFeed<G> rows(memory, call, task.rows, task.suh);
  rows.fetch(task.first_stage);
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
    store(sums, memory, task, column);
    column += kColumns;
  } while (kPasses && column < task.end_column);
}

__device__ void add_row(const Call& call, Shared& memory, int row, int slot) {
  memory.targets[row] = 2 * slot * (kIsDown ? call.columns : 2 * call.splits * call.width);
  memory.sources[row] =
      2 * (kIsDown ? slot * call.width : unsigned(slot) / unsigned(call.top_k) * call.hidden);
}

// A warp sees all of up to 32 slots at once. Batch i is led by slot i, or is empty.
__device__ Batch find_batch(const Call& call, Shared& memory, int leader) {
  const int lane = threadIdx.x % 32, own = lane < call.slots() ? call.expert_of(lane) : -1;
  const int expert = __shfl_sync(kAllLanes, own, leader);
  const unsigned peers = __ballot_sync(kAllLanes, own == expert);
  const int earlier = __popc(peers & ((1u << leader) - 1));
  if (expert < 0 || earlier % kRows) return {};
  const int rows = min(kRows, __popc(peers) - earlier), row = __popc(peers & ((1u << lane) - 1)) - earlier;
  if (threadIdx.x < 32 && own == expert && row >= 0 && row < rows) add_row(call, memory, row, lane);
  return {expert, 0, rows, ceil_div(rows, 8)};
}

__global__ void __launch_bounds__(kThreads, BLOCKS) project(const Call call) {
  extern __shared__ Shared dynamic[];
  Shared& memory = dynamic[0];
  // Down's routing is old news, so it fetches its first weights while its input is still being computed.
  if (!kIsDown) await_previous();
  const Batch batch = call.routed ? call.batches[blockIdx.z] : find_batch(call, memory, blockIdx.z);
  if (!batch.rows) return await_previous();

  const int projection = kIsDown ? kDown : blockIdx.y % 2;
  const Matrix matrix = call.matrices[3 * batch.expert + projection];
  static_assert(kRows <= kThreads);
  if (call.routed && threadIdx.x < batch.rows)
    add_row(call, memory, threadIdx.x, call.order[batch.first + threadIdx.x]);
  Task task{.rows = batch.rows, .groups = batch.groups, .k = int(matrix.k)};
  const char* trellis = call.trellis + matrix.offset;
  if constexpr (kIsDown) {
    task.end_stage = call.width / kBlock;
    task.columns = call.columns;
    task.first_column = blockIdx.x * call.passes * kColumns;
    task.end_column = min(task.first_column + call.passes * kColumns, call.columns);
    task.output = call.products;
    trellis += call.first_column * 2 * task.k;
  } else {
    task.first_stage = blockIdx.y / 2 * call.split_stages;
    task.end_stage = min(task.first_stage + call.split_stages, call.hidden / kBlock);
    task.columns = call.width;
    task.first_column = blockIdx.x * kColumns;
    task.suh = call.suh(batch.expert, projection);
    task.output = call.products + blockIdx.y * call.width;
  }
  WeightFeed weights(memory, trellis, task.k, kIsDown ? call.hidden : call.width);
  weights.aim(task.first_stage, task.warp_column(task.first_column), true);
  for (int step = 0; step < kSteps; ++step) weights.fetch(step, task.k);
  await_previous();
  start_next();
  __syncthreads();
  multiply(call, task, weights, memory);
}

}  // namespace

extern "C" cudaError_t NAME(const Call* call, cudaStream_t stream) {
  const dim3 grid = kIsDown ? dim3(ceil_div(call->columns, call->passes * kColumns), 1, call->batch_count)
                            : dim3(ceil_div(call->width, kColumns), 2 * call->splits, call->batch_count);
  return launch(project, grid, kThreads, sizeof(Shared), *call, stream);
}
