/* The inner loop of every product: a tile of results that stays in registers.
 *
 * Weights are stored in panels of GP_PANEL columns, [columns / GP_PANEL][depth][GP_PANEL], on
 * every instruction set. A panel's rows can be read as vectors, or broadcast one item at a time. */
#pragma once

#include "vector.h"
#include "view.h"

#if GP_LANES == 16 || defined(__aarch64__)
enum { GP_TILE_ROWS = 8 }; /* 32 registers */
#else
enum { GP_TILE_ROWS = 4 };
#endif
enum {
  GP_PANEL = 16,
  GP_TILE_VECTORS = 3,
  GP_TILE_COLUMNS = GP_TILE_VECTORS * GP_LANES,
  GP_LONE_ROW_VECTORS = 8,     /* what a single row needs to hide the latency of its FMAs */
  GP_TASK_PRODUCTS = 1 << 19,  /* the multiply-adds for which waking a thread pays */
  GP_CACHED_FLOATS = 1 << 16,  /* what one operand may take of the level 2 cache */
};

/* result[r][c] (+)= sum over k of left[r][k] * right[k][c] */
typedef struct {
  const float *left;
  int64_t left_stride; /* between rows; with `offsets`, between values of k */
  const float *right;
  int64_t panel_stride;
  const int32_t *offsets; /* if given: where each row of `right` starts, in place of panels */
  int64_t depth;
  float *result;
  int64_t result_stride;
  bool accumulates;
  const char *prefetch; /* what a later tile will need from memory */
  int64_t prefetch_step;
} gp_product;

#define GP_UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)

/* `rows`, `vectors` and `has_offsets` are constants wherever this is inlined. */
GP_INLINE void gp_tile(const gp_product *p, int64_t row, int64_t column, int rows, int vectors,
                       bool has_offsets) {
  gp_f32 sums[GP_TILE_ROWS][GP_LONE_ROW_VECTORS];
  const float *right[GP_LONE_ROW_VECTORS];
  const int64_t row_stride = has_offsets ? 1 : p->left_stride;
  const int64_t depth_stride = has_offsets ? p->left_stride : 1;
  const float *left = p->left + row * row_stride;
  float *result = p->result + row * p->result_stride + column;
  GP_UNROLLED(v, vectors) {
    uint64_t c = column + v * GP_LANES;
    right[v] = p->right + (has_offsets ? c : c / GP_PANEL * p->panel_stride + c % GP_PANEL);
    GP_UNROLLED(r, rows) sums[r][v] = gp_splat(0);
  }
  const char *prefetch = p->prefetch;
  for (int64_t k = 0; k < p->depth; k++, left += depth_stride) {
    int64_t offset = has_offsets ? p->offsets[k] : k * GP_PANEL;
    gp_f32 columns[GP_LONE_ROW_VECTORS];
    GP_UNROLLED(v, vectors) columns[v] = gp_read(right[v] + offset);
    GP_UNROLLED(r, rows) {
      gp_f32 item = gp_splat(left[r * row_stride]);
      GP_UNROLLED(v, vectors) sums[r][v] = gp_fma(item, columns[v], sums[r][v]);
    }
    if (rows == GP_TILE_ROWS) {
      __builtin_prefetch(prefetch, 0, 2);
      prefetch += p->prefetch_step;
    }
  }
  GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) {
    float *address = result + r * p->result_stride + v * GP_LANES;
    gp_write(address, p->accumulates ? gp_read(address) + sums[r][v] : sums[r][v]);
  }
}

GP_INLINE void gp_copy_floats(float *restrict to, const float *restrict from, int64_t stride,
                              int64_t count) {
  if (count < GP_LANES || stride > 2 || stride == 0) {
    for (int64_t i = 0; i < count; i++) to[i] = from[i * stride];
    return;
  }
  for (int64_t next = 0; next < count; next += GP_LANES) {
    int64_t i = gp_smaller(next, count - GP_LANES);
    if (stride == 1) gp_write(to + i, gp_read(from + i));
    else GP_EACH_LANE(lane) to[i + lane] = from[2 * (i + lane)];
  }
}

typedef void gp_tile_function(const gp_product *, int64_t row, int64_t column);

#define GP_TILE_NAME(kind, rows, vectors) gp_tile_##kind##_##rows##x##vectors
#define GP_DEFINE_TILE(kind, rows, vectors)                                                    \
  static void GP_TILE_NAME(kind, rows, vectors)(const gp_product *p, int64_t r, int64_t c) {   \
    gp_tile(p, r, c, rows < GP_TILE_ROWS ? rows : GP_TILE_ROWS, vectors, kind);                \
  }
#define GP_LIST_TILE(kind, rows, vectors) [kind][rows][vectors] = GP_TILE_NAME(kind, rows, vectors),
#define GP_WIDTHS(X, kind, rows) X(kind, rows, 1) X(kind, rows, 2) X(kind, rows, 3)
#define GP_HEIGHTS(X, kind) \
  GP_WIDTHS(X, kind, 1) GP_WIDTHS(X, kind, 2) GP_WIDTHS(X, kind, 4) GP_WIDTHS(X, kind, 8) X(kind, 1, 8)
#define GP_TILES(X) GP_HEIGHTS(X, 0) GP_HEIGHTS(X, 1)

GP_TILES(GP_DEFINE_TILE)
static gp_tile_function *const gp_tiles[2][9][9] = {GP_TILES(GP_LIST_TILE)};

static int gp_next_height(int64_t rows) {
  return rows >= GP_TILE_ROWS ? GP_TILE_ROWS : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
}

/* In vectors. Two tiles of two are faster than one of three and one of one. */
static int gp_next_width(int64_t rows, int64_t columns) {
  int64_t vectors = gp_divide_up(columns, GP_LANES);
  if (rows == 1 && vectors >= GP_LONE_ROW_VECTORS) return GP_LONE_ROW_VECTORS;
  return vectors == GP_TILE_VECTORS + 1 ? 2 : gp_smaller(vectors, GP_TILE_VECTORS);
}

/* Computes whole vectors, so the result and the right operand need room for them. */
static void gp_multiply(const gp_product *product, int64_t rows, int64_t columns) {
  for (int64_t column = 0, width; column < columns; column += width * GP_LANES) {
    width = gp_next_width(rows, columns - column);
    for (int64_t row = 0, height; row < rows; row += height) {
      height = gp_next_height(rows - row);
      gp_tiles[product->offsets != NULL][height][width](product, row, column);
    }
  }
}
