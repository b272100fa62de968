/* These are the parts that microkernels share. Wherever they are inlined, the size of the tile is a
 * constant. */
#pragma once

#include "product/product.h"
#include "simd/convert.h"

/* clang-format off */
#define GP_EACH_HEIGHT(X, ...)                                            \
  X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) \
  X(5, __VA_ARGS__) X(6, __VA_ARGS__) X(7, __VA_ARGS__) X(8, __VA_ARGS__)
#define GP_EACH_WIDTH(X, ...) \
  X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(8, __VA_ARGS__)

#define GP_DEFINE_TILE(rows, width, name, microkernel, exists)                  \
  static void name##_##rows##x##width(const gp_gemm_args *p, gp_gemm_tile *t) { \
    if (exists(rows, width)) microkernel(p, t, rows, width);                    \
    else __builtin_trap();                                                      \
  }
#define GP_TILE_BIT(rows, width, name, exists) | exists(rows, width) << rows
#define GP_LIST_TILE(rows, width, name, exists) exists(rows, width) ? name##_##rows##x##width : 0,
#define GP_LIST_WIDEST(rows, widest) widest(rows),
#define GP_DEFINE_WIDTH(...) GP_EACH_HEIGHT(GP_DEFINE_TILE, __VA_ARGS__)
#define GP_LIST_WIDTH(width, ...)                               \
  [width] = {0 GP_EACH_HEIGHT(GP_TILE_BIT, width, __VA_ARGS__), \
             {0, GP_EACH_HEIGHT(GP_LIST_TILE, width, __VA_ARGS__)}},

/* Defines a tiling with a copy of the microkernel for each size where `exists(rows, width)` holds.
 * A product of so many rows prefers the width `widest(rows)`. Where a height or the least width is
 * missing, a larger tile stands in, and has to mind the end of the result. */
#define GP_DEFINE_TILING(name, microkernel, unit, exists, widest)             \
  GP_EACH_WIDTH(GP_DEFINE_WIDTH, name, microkernel, exists)                   \
  static const gp_tiling name = {unit,                                        \
                                 {0, GP_EACH_HEIGHT(GP_LIST_WIDEST, widest)}, \
                                 {GP_EACH_WIDTH(GP_LIST_WIDTH, name, exists)}}
/* clang-format on */

_Static_assert((int)GP_GEMM_ROWS <= GP_MAX_TILE, "a height has no microkernel");

typedef gp_f32 gp_sums[GP_MAX_TILE][GP_MAX_TILE * GP_PANEL_VECTORS];

/* Returns where vector `v` of a tile's line is, from the line of its first panel. */
GP_INLINE int64_t gp_across(int v, int64_t panel_stride) {
  return v / GP_PANEL_VECTORS * panel_stride + v % GP_PANEL_VECTORS * GP_LANES;
}

/* Of the tile's `height` rows, those beyond `rows` repeat the last. */
GP_INLINE void gp_find_rows(const gp_gemm_args *p, const float **left, int64_t row, int64_t rows,
                            int height) {
  left[0] = p->left + row * p->left_stride;
  GP_UNROLLED(r, height - 1) left[r + 1] = left[r] + (r + 1 < rows ? p->left_stride : 0);
}

/* Does the same for any run. Returns whether there is anything to multiply. */
GP_INLINE bool gp_find_run(const gp_gemm_args *p, const float **left, int64_t run, int64_t row,
                           int64_t rows, int height) {
  if (!p->runs.count) {
    gp_find_rows(p, left, row, rows, height);
    return true;
  }
  const float *const *starts = p->runs.starts + run * p->runs.stride + row;
  bool is_zero = true;
  if (rows >= height && starts[0] != p->runs.zeros) {
    GP_UNROLLED(r, height) left[r] = starts[r] + p->runs.offset;
    return true;
  }
  GP_UNROLLED(r, height) is_zero = is_zero && starts[gp_smaller(r, rows - 1)] == p->runs.zeros;
  GP_UNROLLED(r, height) left[r] = starts[gp_smaller(r, rows - 1)] + p->runs.offset;
  return !is_zero;
}

GP_INLINE void gp_clear_sums(gp_sums sums, int rows, int vectors) {
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);
}

/* Reads vector `v` of line `k`, from panels whose type has this number in ONNX. */
GP_INLINE gp_f32 gp_read_line(const float **panels, int64_t k, int v, int type) {
  const float *panel = panels[v / GP_PANEL_VECTORS];
  const int64_t item = k * GP_PANEL + v % GP_PANEL_VECTORS * GP_LANES;
  if (type == ORT_FLOAT16) return gp_read_f16((const uint16_t *)panel + item);
  if (type == ORT_BFLOAT16) return gp_read_bf16((const uint16_t *)panel + item);
  return gp_read(panel + item);
}

/* Whichever operand has fewer vectors is held in registers while the other streams past. */
GP_INLINE void gp_float_step(gp_sums sums, const float **left, const float **right, int64_t k,
                             int rows, int vectors, int type) {
  gp_f32 held[GP_MAX_TILE];
  if (rows >= vectors) {
    GP_UNROLLED(v, vectors) held[v] = gp_read_line(right, k, v, type);
    GP_UNROLLED(r, rows) {
      gp_f32 item = gp_splat(left[r][k]);
      GP_UNROLLED(v, vectors) sums[r][v] = gp_accumulate(sums[r][v], item, held[v]);
    }
  } else {
    GP_UNROLLED(r, rows) held[r] = gp_splat(left[r][k]);
    GP_UNROLLED(v, vectors) {
      gp_f32 columns = gp_read_line(right, k, v, type);
      GP_UNROLLED(r, rows) sums[r][v] = gp_accumulate(sums[r][v], held[r], columns);
    }
  }
}

/* Writes the vectors that have any of the tile's first `columns`. */
GP_INLINE void gp_write_tile(const gp_gemm_args *p, gp_gemm_tile *t, gp_sums sums, int rows,
                             int vectors, int64_t columns) {
#define GP_EACH_SUM(r, v)   \
  GP_UNROLLED(r, rows)      \
    GP_UNROLLED(v, vectors) \
      if (v * GP_LANES < columns)
  const int64_t stride = p->result_stride, column = t->column;
  float *result = p->result + t->row * stride + column;
  if (p->accumulates)
    GP_EACH_SUM(r, v) sums[r][v] += gp_read(result + r * stride + v * GP_LANES);
  if (p->bias)
    GP_EACH_SUM(r, v) sums[r][v] += gp_read(p->bias + column + v * GP_LANES);
  if (p->bounds)
    GP_EACH_SUM(r, v) sums[r][v] = gp_at_least(sums[r][v], p->bounds[0]);
  if (p->bounds && p->bounds[1] < INFINITY)
    GP_EACH_SUM(r, v) sums[r][v] = gp_at_most(sums[r][v], p->bounds[1]);
  GP_EACH_SUM(r, v) gp_write(result + r * stride + v * GP_LANES, sums[r][v]);
#undef GP_EACH_SUM
}

/* Does the same for a tile that may reach beyond the last row too. */
GP_OUT_OF_LINE __attribute__((unused)) void gp_write_part_of_tile(const gp_gemm_args *p,
                                                                  const gp_gemm_tile *t,
                                                                  gp_sums sums, int rows,
                                                                  int vectors) {
  const int64_t columns = gp_smaller(gp_round_up(t->columns, GP_COLUMN_UNIT), vectors * GP_LANES);
  for (int r = 0; r < gp_smaller(rows, t->rows); r++)
    for (int v = 0; v * GP_LANES < columns; v++) {
      gp_gemm_tile one = {.row = t->row + r, .column = t->column + v * GP_LANES};
      gp_sums sum;
      sum[0][0] = sums[r][v];
      gp_write_tile(p, &one, sum, 1, 1, GP_LANES);
    }
}
