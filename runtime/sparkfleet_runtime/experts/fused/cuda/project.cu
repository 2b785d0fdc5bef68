// Multiplies batches of rows by their experts' matrices, which are decoded in registers as they stream by.
//
// A block takes one batch, one projection, kColumns outputs and one split of the inputs. Weights are the
// tensor cores' 16x16 operand and rows their 8-wide one, so a lone token wastes little.
#include "feeds.cuh"

#ifndef FOLD
#define FOLD 0
#endif

namespace {

struct Task {
  int rows, k;
  int first_stage, end_stage;
  const uint16_t* input;
  const uint16_t* suh;
  bool bfloat, late;
  uint16_t* output;  // this warp's columns of slot 0; null if they lie past the matrix
  int output_stride;
};

// Stages are counted in Hadamard blocks of inputs.
template <int K, int G>
__device__ void multiply_step(float4 (&sums)[G][kTiles], WeightFeed& weights, const RowFeed<G>& rows, int stage,
                              int step) {
  Strip<K> strips[kTiles];
  weights.take(step, strips);
  constexpr int kParts = RowFeed<G>::kDoubled ? 4 : 2;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    uint4 operands[kTiles][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Strip<K>& s = strips[tile];
        const int row = (2 * part + half) * 8 / kParts;
        if constexpr (RowFeed<G>::kDoubled) {
          operands[tile][half] = {s.terms(row, 0), s.terms(row, 1), s.terms(row + 1, 0), s.terms(row + 1, 1)};
        } else if (G <= FOLD || (FOLD < 0 && half)) {
          const int lane = threadIdx.x % 32;
          const uint2 select{lane / 4 == lane % 4 * 2 ? 0x3C003C00u : 0u, lane / 4 == lane % 4 * 2 + 1 ? 0x3C003C00u : 0u};
          const uint2 a = mma_half({s.terms(row, 0), s.terms(row, 1), s.terms(row + 1, 0), s.terms(row + 1, 1)}, select);
          const uint2 b = mma_half({s.terms(row + 2, 0), s.terms(row + 2, 1), s.terms(row + 3, 0), s.terms(row + 3, 1)}, select);
          operands[tile][half] = {a.x, a.y, b.x, b.y};
        } else {
          operands[tile][half] = {s.pair(row, 0), s.pair(row, 1), s.pair(row + 2, 0), s.pair(row + 2, 1)};
        }
      }
    }
#pragma unroll
    for (int group = 0; group < G; ++group) {
      const uint4 inputs = rows.read(stage, step, group, part);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) mma(sums[group][tile], operands[tile][0], {inputs.x, inputs.y});
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) mma(sums[group][tile], operands[tile][1], {inputs.z, inputs.w});
    }
  }
}

// Sums are transposed in the warp's spent weight buffer, so that rows are written in one piece.
template <int G>
__device__ void store(const float4 (&sums)[G][kTiles], const Task& task, const Shared& memory, uint32_t buffer) {
  constexpr int kChunks = 2 * kTiles, kRowBytes = 16 * kChunks + 16;
  static_assert(8 * kRowBytes <= kStepBytes);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int group = 0; group < G; ++group) {
    const uint32_t staged = buffer + group % kSteps * kStepBytes;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const uint2 left = pack(sums[group][tile]), right = pack(sums[group][tile + 1]);
      store_transposed(staged + lane % 8 * kRowBytes + 32 * tile + lane / 8 * 16, {left.x, left.y, right.x, right.y});
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTiles / 2; ++i) {
      const int row = (32 * i + lane) / kChunks, chunk = lane % kChunks;
      if (8 * group + row >= task.rows) continue;
      uint16_t* target = task.output + (memory.slots[8 * group + row] * task.output_stride + 8 * chunk);
      *reinterpret_cast<uint4*>(target) = shared<uint4>(staged + row * kRowBytes + 16 * chunk);
    }
  }
}

// Runs the loop that is unrolled for the fewest groups that cover the batch.
template <int G = 1>
__device__ void multiply(int groups, const Task& task, WeightFeed& weights, Shared& memory) {
  if constexpr (G < kGroups) {
    if (groups > G) return multiply<G + (G < 4 || kGroups <= 8 ? 1 : 2)>(groups, task, weights, memory);
  }
  RowFeed<G> rows(memory, task.rows, task.input, task.suh, task.bfloat);
  float4 sums[G][kTiles] = {};
  rows.fetch(task.first_stage);
  commit_copies();
  commit_copies();  // so that the first wait covers all of the above
  for (int stage = task.first_stage; stage < task.end_stage; ++stage) {
    await_older_copies();
    rows.prepare(stage);
    __syncthreads();
    if (stage + 1 < task.end_stage) rows.fetch(stage + 1);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      await_older_copies();
      if (task.k == 2) {
        multiply_step<2>(sums, weights, rows, stage, step);
      } else if (task.k == 3) {
        multiply_step<3>(sums, weights, rows, stage, step);
      } else {
        multiply_step<4>(sums, weights, rows, stage, step);
      }
    }
  }
  if (task.late) start_next();
  if (task.output) store(sums, task, memory, weights.buffer());
}

__device__ void add_row(const Call& call, Shared& memory, int row, int slot) {
  memory.slots[row] = slot;
  memory.sources[row] = call.down ? slot * call.width : slot / call.top_k * call.hidden;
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

__device__ Batch read_batch(const Call& call, Shared& memory, int index) {
  const Batch batch = call.batches[index];
  if (threadIdx.x < batch.rows) add_row(call, memory, threadIdx.x, call.order[batch.first + threadIdx.x]);
  return batch;
}

__global__ void __launch_bounds__(kThreads, BLOCKS) project(const Call call) {
  extern __shared__ Shared dynamic[];
  Shared& memory = dynamic[0];
  const bool late = call.late >> call.down & 1;
  // Down's routing is old news, so it fetches its first weights while its input is still being computed.
  if (!call.down) await_previous();
  const Batch batch = call.routed ? read_batch(call, memory, blockIdx.z) : find_batch(call, memory, blockIdx.z);
  if (!batch.rows) return await_previous();

  const int projections = call.down ? 1 : 2, projection = call.down ? kDown : blockIdx.y % 2;
  const int split = call.down ? blockIdx.y : blockIdx.y / 2;
  const int stages = (call.down ? call.width : call.hidden) / kBlock, share = ceil_div(stages, call.splits);
  const int warp = threadIdx.x / 32, column = blockIdx.x * kColumns + warp * 16 * kTiles;
  const bool inside = column < call.columns;
  const Matrix matrix = call.matrices[3 * batch.expert + projection];
  const Task task{
      .rows = batch.rows,
      .k = int(matrix.k),
      .first_stage = split * share,
      .end_stage = min(stages, split * share + share),
      .input = call.down ? call.inner : call.states,
      .suh = call.down ? nullptr : call.suh(batch.expert, projection),
      .bfloat = !call.down && call.states_dtype == kBfloat,
      .late = late,
      .output = inside ? call.products + (blockIdx.y * call.columns + column) : nullptr,
      .output_stride = call.splits * projections * call.columns,
  };
  WeightFeed weights(call.trellis + matrix.offset, task.k, call.down ? call.hidden : call.width,
                     call.first_column + (inside ? column : 0), kSteps * task.first_stage,
                     kSteps * (task.end_stage - task.first_stage), shared_address(memory.weights[warp]));
  for (int step = 0; step < kSteps; ++step) weights.fetch(step, task.k);
  await_previous();
  if (!late) start_next();
  __syncthreads();
  multiply(batch.groups, task, weights, memory);
}

}  // namespace

extern "C" cudaError_t NAME(const Call* call, cudaStream_t stream) {
  const auto error = cudaFuncSetAttribute(project, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  const dim3 grid(ceil_div(call->columns, kColumns), call->splits * (call->down ? 1 : 2), call->batch_count);
  return error ? error : launch(project, grid, kThreads, sizeof(Shared), *call, stream);
}
