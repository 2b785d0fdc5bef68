// The shape of a block of project.cu. The build compiles that file once for each shape in plan.py.
#pragma once

#include "call.cuh"

constexpr int kWarps = WARPS;
constexpr int kTiles = TILES;    // of 16 columns, for each warp
constexpr int kGroups = GROUPS;  // of 8 rows, at most
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = 8 * kGroups;
constexpr int kColumns = 16 * kTiles * kWarps;

// A stage covers one Hadamard block of inputs, in two steps of four tiles.
constexpr int kSteps = 2;

// The paddings keep a warp's reads on different banks.
__host__ __device__ constexpr int row_bytes(bool doubled) { return (doubled ? 4 : 2) * kBlock + 16; }
constexpr int kTileRowBytes = 128 * kTiles + 32;
constexpr int kStepBytes = 4 * kTileRowBytes;

constexpr int kStageBytes = kGroups <= kDoubledGroups
                                ? kRows * row_bytes(true)
                                : (kRows < 32 ? 32 : kRows) * row_bytes(false);
static_assert(kGroups <= kDoubledGroups || kStageBytes >= 8 * kDoubledGroups * row_bytes(true));

struct Shared {
  alignas(128) char weights[kWarps][kSteps][kStepBytes];
  alignas(128) char rows[2][kStageBytes];
  int slots[kRows];
  int sources[kRows];  // where each row starts in the input, in entries
};
static_assert(sizeof(Shared) <= 99 << 10, "a GB10 gives a block no more");
