// The shape of a block of project.cu. The build compiles that file once for each shape in plan.py.
#pragma once

#include "call.cuh"

constexpr bool kIsDown = DOWN;  // or else gate and up
// A direct shape finishes its products on the chip. The others store them, for activate.cu or combine.cu.
constexpr bool kDirect = DIRECT;
constexpr int kWarps = WARPS;
constexpr int kTiles = TILES;    // of 16 columns, for each warp
constexpr int kGroups = GROUPS;  // of 8 rows, at most
// A block of down is short. Where few fit an SM, it goes on to further columns, to start less often.
constexpr bool kPasses = kIsDown && kGroups >= 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = 8 * kGroups;
constexpr int kWarpColumns = 16 * kTiles;
constexpr int kColumns = kWarpColumns * kWarps;

// A stage covers one Hadamard block of inputs, in two steps of four tiles.
constexpr int kSteps = 2;

// The paddings keep a warp's accesses on different banks.
__host__ __device__ constexpr int row_bytes(bool doubled) { return (doubled ? 4 : 2) * kBlock + 16; }
constexpr int kTileRowBytes = 128 * kTiles + 32;
constexpr int kStepBytes = 4 * kTileRowBytes;
constexpr int kStageBytes =
    kGroups == 1 ? 8 * row_bytes(true) : ceil_div(kRows, 2 * kWarps) * 2 * kWarps * row_bytes(false);

// What a block has to do. Stages count Hadamard blocks of inputs.
struct Task {
  int expert, rows, groups, k;
  bool keep;  // the next launch starts with this batch, so its rows of Call::inner should stay in L2
  int first_stage, end_stage;
  int first_column, end_column, columns;
  const char* trellis;
  const uint16_t* suh;
  uint16_t* output;

  // Whether down's rows are read again soon after the pass over these columns.
  __device__ bool reads_again(int column) const { return keep || column + kColumns < end_column; }

  // A warp whose columns lie past the matrix's repeats the last ones.
  __device__ int warp_column(int column) const {
    return min(column + int(threadIdx.x / 32) * kWarpColumns, columns - kWarpColumns);
  }
};

struct Shared {
  alignas(128) char weights[kWarps][kSteps][kStepBytes];
  alignas(128) char rows[2][kStageBytes];
  // Where each row starts in the input and in the output, in bytes. An odd source is worth keeping in L2.
  unsigned sources[kRows], targets[kRows];
  float factors[kIsDown ? 1 : kRows];                        // by which each row of states is divided
  float traded_factors[2][kDirect && !kIsDown ? kRows : 1];  // those of gate and of up
  Share shares[kDirect && kIsDown ? kRows : 1];
  Task task;  // for what follows the inner loops, which cannot spare the registers
};

// The blocks that an SM should hold, which bounds their registers. A GB10's SM has 100 KiB of shared memory
// to an H100's 228, and a block needs 1 KiB more than it asks for. Where fewer fit, each may have more.
#if __CUDA_ARCH__ >= 1200
constexpr int kFitting = (100 << 10) / (sizeof(Shared) + 1024);
constexpr int kBlocks = BLOCKS < kFitting ? BLOCKS : kFitting;
#else
constexpr int kBlocks = BLOCKS;
#endif

static_assert(!kDirect || (kTiles == 2 && kGroups >= 8 && (kWarps == 8 || (kIsDown && kWarps == 4))));
static_assert(kGroups <= kMostGroups && (kTiles == 2 || kTiles == 4));
static_assert(sizeof(Shared) <= 99 << 10, "a GB10 gives a block no more");
