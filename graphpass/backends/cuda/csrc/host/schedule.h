/* The sizes and addresses of a sweep decide which entry point runs it, and on what grid. */
#pragma once

#include "cuda/device/launch.h"
#include "loops/sweep.h"

_Static_assert((int)GP_WIDE_RANK == GP_MAX_RANK, "a wide launch has to take any sweep");

/* A kernel without reductions has all but the last. */
typedef enum { GP_VECTOR, GP_SCALAR, GP_WIDE, GP_LONG, GP_ENTRIES } gp_entry;

static const char *const gp_entry_names[GP_ENTRIES] = {"vector", "scalar", "wide", "long"};

typedef struct {
  gp_entry entry;
  int64_t count; /* as in a launch's space */
  int64_t blocks, threads_x, threads_y;
} gp_schedule;

/* Positions stay well under 2^31, where dividing by a multiplier is exact. Tests lower the limit.
 */
#if !defined(GP_SMALL_ELEMENTS)
#define GP_SMALL_ELEMENTS (1 << 30)
#endif

static bool gp_fits_small(const gp_sweep *sweep) {
  const gp_shape *shape = &sweep->shape;
  if (shape->rank > GP_SMALL_RANK || gp_size(shape) > GP_SMALL_ELEMENTS) return false;
  for (int k = 0; k < sweep->count; k++) {
    int64_t last = 0;
    for (int axis = 0; axis < shape->rank; axis++)
      last += (shape->dims[axis] - 1) * sweep->operands[k].strides[axis];
    if (last > UINT32_MAX) return false;
  }
  return true;
}

/* Small launches need far fewer instructions, so a sweep that is too large for one is cut in two.
 * Returns where to cut its outermost axis, or 0. */
static int64_t gp_cut(const gp_sweep *sweep) {
  const int rank = sweep->shape.rank;
  const bool is_one_row = sweep->kernel->row_axes && rank == 1;
  if (rank > GP_SMALL_RANK || is_one_row || gp_fits_small(sweep)) return 0;
  const int64_t half = sweep->shape.dims[rank - 1] / 2;
  return half < GP_WIDEST_ACCESS ? half : gp_round_up(half, GP_WIDEST_ACCESS);
}

/* Rows have to be whole vectors, and each operand aligned along them or else constant. */
static bool gp_fits_vectors(const gp_sweep *sweep, int lanes) {
  if (sweep->shape.dims[0] % lanes) return false;
  for (int k = 0; k < sweep->count; k++) {
    const gp_operand *operand = &sweep->operands[k];
    if (!operand->strides[0]) continue;
    uintptr_t starts = (uintptr_t)operand->data;
    for (int axis = 1; axis < sweep->shape.rank; axis++) starts |= operand->strides[axis];
    const int64_t alignment = gp_smaller(lanes * operand->item_bytes, GP_WIDEST_ACCESS);
    if (operand->strides[0] != operand->item_bytes || starts % alignment) return false;
  }
  return true;
}

static gp_schedule gp_schedule_map(const gp_sweep *sweep, gp_entry entry, int lanes) {
  const int64_t count = gp_size(&sweep->shape);
  const int64_t tiles[] = {[GP_VECTOR] = lanes * GP_MAP_VECTORS,
                           [GP_SCALAR] = GP_MAP_SCALARS(sweep->count),
                           [GP_WIDE] = 1};
  return (gp_schedule){entry, count, gp_divide_up(count, tiles[entry] * GP_BLOCK_THREADS),
                       GP_BLOCK_THREADS, 1};
}

static gp_schedule gp_schedule_rows(const gp_sweep *sweep, gp_entry entry, int lanes) {
  const int64_t length = sweep->shape.dims[0], rows = gp_size(&sweep->shape) / length;
  int64_t threads =
      gp_divide_up(length, entry == GP_VECTOR ? lanes * GP_ROW_VECTORS : GP_ROW_SCALARS);
  if (threads > GP_MAX_THREADS) {
    entry = entry == GP_VECTOR ? GP_LONG : GP_WIDE;
    threads = GP_MAX_THREADS;
  } else if (threads > GP_WARP) {
    threads = gp_round_up(threads, GP_WARP);
  } else {
    while (threads & (threads - 1)) threads++;
  }
  const int64_t rows_per_block = gp_larger(GP_BLOCK_THREADS / threads, 1);
  return (gp_schedule){entry, rows, gp_divide_up(rows, rows_per_block), threads, rows_per_block};
}

/* The sweep is collapsed, and not empty. */
static gp_schedule gp_schedule_sweep(const gp_sweep *sweep, int lanes) {
  gp_entry entry = GP_WIDE;
  if (gp_fits_small(sweep)) entry = gp_fits_vectors(sweep, lanes) ? GP_VECTOR : GP_SCALAR;
  return (sweep->kernel->row_axes ? gp_schedule_rows : gp_schedule_map)(sweep, entry, lanes);
}

/* Fills in the two arguments of an entry point. Axes beyond the sweep's have size 1.
 *
 * With s = ceil(log2(d)) and m = floor(2^bits * (2^s - d) / d) + 1, n / d is (high(n * m) + n) >>
 * s. */
#define GP_DEFINE_ARGUMENTS(width, index, double_index, most_axes)                              \
  static void gp_##width##_arguments(gp_##width##_space *space, gp_##width##_operand *operands, \
                                     const gp_sweep *sweep, int64_t count) {                    \
    const int rank = sweep->shape.rank;                                                         \
    *space = (gp_##width##_space){.count = count, .rank = rank};                                \
    for (int axis = 0; axis < most_axes; axis++) {                                              \
      const index size = axis < rank ? sweep->shape.dims[axis] : 1;                             \
      const int shift = size > 1 ? 64 - __builtin_clzll(size - 1) : 0;                          \
      const double_index excess = ((double_index)1 << shift) - size;                            \
      space->axes[axis] =                                                                       \
          (gp_##width##_axis){size, (excess << 8 * sizeof(index)) / size + 1, shift};           \
    }                                                                                           \
    for (int k = 0; k < sweep->count; k++) {                                                    \
      operands[k] = (gp_##width##_operand){.data = sweep->operands[k].data};                    \
      for (int axis = 0; axis < rank; axis++)                                                   \
        operands[k].strides[axis] = sweep->operands[k].strides[axis];                           \
    }                                                                                           \
  }

GP_DEFINE_ARGUMENTS(small, uint32_t, uint64_t, GP_SMALL_RANK)
GP_DEFINE_ARGUMENTS(wide, uint64_t, unsigned __int128, GP_WIDE_RANK)
