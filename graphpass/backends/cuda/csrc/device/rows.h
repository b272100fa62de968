/* A row belongs to `blockDim.x` threads: a power of two within a warp, or several whole warps.
 *
 * A row that fits stays in their registers, and is read once. A longer one is read again for each
 * round of reductions. */
#pragma once

#include "tile.h"

struct gp_sum {
  static GP_DEVICE float start() { return 0; }
  static GP_DEVICE float step(float a, float b) { return a + b; }
};

struct gp_max {
  static GP_DEVICE float start() { return gp_bits_f32(0xff800000u); }
  static GP_DEVICE float step(float a, float b) { return fmaxf(a, b); }
};

/* Gives every thread of a row the result. Each register has its own shared memory, which saves the
 * barrier that reusing it would take. */
template <class Reduction, int Register>
GP_DEVICE float gp_across_row(float x) {
  GP_UNROLLED(bit, 5)
    if (1u << bit < blockDim.x) x = Reduction::step(x, __shfl_xor_sync(~0u, x, 1 << bit));
  if (blockDim.x <= GP_WARP) return x;

  __shared__ float of_warps[GP_MAX_THREADS / GP_WARP];
  const unsigned warps = blockDim.x / GP_WARP;
  float *of_row = of_warps + threadIdx.y * warps;
  if (threadIdx.x % GP_WARP == 0) of_row[threadIdx.x / GP_WARP] = x;
  __syncthreads();
  x = of_row[0];
#pragma unroll 1
  for (unsigned warp = 1; warp < warps; warp++) x = Reduction::step(x, of_row[warp]);
  return x;
}

/* Puts the tile on the columns from `start` on. Returns false if the row ends before them. */
template <class Tile>
GP_DEVICE bool gp_place(Tile &tile, typename Tile::index start) {
  typedef typename Tile::index index;
  const index row = (index)blockIdx.x * blockDim.y + threadIdx.y, length = tile.space.axes[0].size;
  const bool has_row = row < tile.space.count; /* the other threads still meet the barriers */
  tile.rows[0] = has_row ? row : 0;
  GP_UNROLLED(part, Tile::parts) {
    const index column = start + (part * blockDim.x + threadIdx.x) * Tile::lanes;
    tile.is_inside[part] = has_row && column < length;
    tile.columns[part] = column < length ? column : 0;
  }
  return start < length;
}

#define GP_ALONG_ROW \
  for (decltype(tile.space.count) start = 0; gp_place(tile, start); start += blockDim.x * tile.size)

#define GP_FOLD(reduction, name, expression) \
  GP_UNROLLED(i, tile.size)                  \
    if (tile.is_inside[i / tile.lanes]) name = gp_##reduction::step(name, expression)

template <class Kernel, class Width, int Lanes, int Parts>
GP_DEVICE void gp_rows(gp_tile<Width, Lanes, Parts, 1> tile) {
  gp_place(tile, 0);
  Kernel::run(tile);
}

template <class Kernel, class Width, int Lanes, int Parts>
GP_DEVICE void gp_long_rows(gp_tile<Width, Lanes, Parts, 1> tile) {
  gp_place(tile, 0);
  Kernel::run_in_loops(tile);
}

#define GP_ROWS_ENTRIES(kernel)                                                                    \
  GP_ENTRY(kernel, vector, GP_MAX_THREADS, gp_small,                                               \
           gp_rows<kernel, gp_small, kernel::lanes, GP_ROW_VECTORS>)                               \
  GP_ENTRY(kernel, scalar, GP_MAX_THREADS, gp_small, gp_rows<kernel, gp_small, 1, GP_ROW_SCALARS>) \
  GP_ENTRY(kernel, long, GP_MAX_THREADS, gp_small,                                                 \
           gp_long_rows<kernel, gp_small, kernel::lanes, GP_ROW_VECTORS>)                          \
  GP_ENTRY(kernel, wide, GP_MAX_THREADS, gp_wide, gp_long_rows<kernel, gp_wide, 1, 4>)
