/* The threads of a block take neighbouring parts, so that their accesses coalesce. */
#pragma once

#include "tile.h"

template <class Kernel, class Width, int Lanes, int Parts>
GP_DEVICE void gp_map(gp_tile<Width, Lanes, Parts, Parts> tile) {
  typedef typename Width::index index;
  GP_UNROLLED(part, Parts) {
    index position = (((index)blockIdx.x * Parts + part) * blockDim.x + threadIdx.x) * Lanes;
    tile.is_inside[part] = position < tile.space.count;
    if (!tile.is_inside[part]) position = 0;
    tile.rows[part] = Width::divide(position, tile.space.axes[0]);
    tile.columns[part] = position - tile.rows[part] * tile.space.axes[0].size;
  }
  if (tile.is_inside[0]) Kernel::run(tile);
}

#define GP_POINTWISE_ENTRIES(kernel)                                      \
  GP_ENTRY(kernel, vector, GP_BLOCK_THREADS, gp_small,                    \
           gp_map<kernel, gp_small, kernel::lanes, GP_MAP_VECTORS>)       \
  GP_ENTRY(kernel, scalar, GP_BLOCK_THREADS, gp_small,                    \
           gp_map<kernel, gp_small, 1, GP_MAP_SCALARS(kernel::operands)>) \
  GP_ENTRY(kernel, wide, GP_BLOCK_THREADS, gp_wide, gp_map<kernel, gp_wide, 1, 1>)
