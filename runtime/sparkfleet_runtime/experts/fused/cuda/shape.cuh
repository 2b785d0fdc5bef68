// The shape of a block of project.cu. The build compiles that file once for each shape in plan.py.
#pragma once

#include "call.cuh"

constexpr bool kIsDown = DOWN;  // or else gate and up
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

struct Shared {
  alignas(128) char weights[kWarps][kSteps][kStepBytes];
  alignas(128) char rows[2][kStageBytes];
  // Where each row starts in the input and in the products, in bytes
  unsigned sources[kRows], targets[kRows];
};
static_assert(kGroups <= kMostGroups && (kTiles == 2 || kTiles == 4));
static_assert(sizeof(Shared) <= 99 << 10, "a GB10 gives a block no more");
