/* The microkernel of a matrix product keeps a tile of results in registers. A tile is a few rows
 * high and a few column units wide, and each size has a microkernel of its own. */
#include "gemm/gemm.h"

enum {
  GP_UNIT_VECTORS = GP_COLUMN_UNIT / GP_LANES,
  GP_PANEL_UNITS = GP_PANEL / GP_COLUMN_UNIT,
  GP_GEMM_WIDTH = GP_GEMM_PANELS * GP_PANEL_UNITS,
};

/* The registers hold a tile of this many rows for this width. */
#define GP_TALLEST(width)                       \
  ((width) <= GP_GEMM_WIDTH      ? GP_GEMM_ROWS \
   : (width) > 2 * GP_GEMM_WIDTH ? 1            \
                                 : GP_GEMM_ROWS * GP_GEMM_WIDTH / (width))

typedef gp_f32 gp_sums[GP_GEMM_ROWS][GP_GEMV_PANELS * GP_PANEL_VECTORS];

/* Whichever operand has fewer vectors is held in registers while the other streams past. */
GP_INLINE void gp_gemm_step(gp_sums sums, const float **left, const float **right, int k, int rows,
                            int vectors) {
#define GP_COLUMNS(v) \
  gp_read(right[v / GP_PANEL_VECTORS] + k * GP_PANEL + v % GP_PANEL_VECTORS * GP_LANES)
  gp_f32 held[GP_GEMM_ROWS];
  if (rows >= vectors) {
    GP_UNROLLED(v, vectors) held[v] = GP_COLUMNS(v);
    GP_UNROLLED(r, rows) {
      gp_f32 item = gp_splat(left[r][k]);
      GP_UNROLLED(v, vectors) sums[r][v] = gp_accumulate(sums[r][v], item, held[v]);
    }
  } else {
    GP_UNROLLED(r, rows) held[r] = gp_splat(left[r][k]);
    GP_UNROLLED(v, vectors) {
      gp_f32 columns = GP_COLUMNS(v);
      GP_UNROLLED(r, rows) sums[r][v] = gp_accumulate(sums[r][v], held[r], columns);
    }
  }
#undef GP_COLUMNS
}

GP_INLINE void gp_advance_all(const float **pointers, int count, int64_t step) {
  GP_UNROLLED(i, count) {
    pointers[i] += step;
    GP_OPAQUE(pointers[i]);
  }
}

GP_INLINE void gp_write_tile(const gp_gemm_args *p, gp_sums sums, int64_t row, int64_t column,
                             int rows, int vectors) {
  const int64_t stride = p->result_stride;
  float *result = p->result + row * stride + column;
  if (p->accumulates)
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, vectors) sums[r][v] += gp_read(result + r * stride + v * GP_LANES);
  if (p->bias)
    GP_UNROLLED(v, vectors)
      GP_UNROLLED(r, rows) sums[r][v] += gp_read(p->bias + column + v * GP_LANES);
  if (p->bounds)
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, vectors) sums[r][v] = gp_at_least(sums[r][v], p->bounds[0]);
  if (p->bounds && p->bounds[1] < INFINITY)
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, vectors) sums[r][v] = gp_at_most(sums[r][v], p->bounds[1]);
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, vectors) gp_write(result + r * stride + v * GP_LANES, sums[r][v]);
}

/* Returns whether there is anything to multiply. */
GP_INLINE bool gp_find_run(const gp_gemm_args *p, const float **left, int64_t run, int64_t row,
                           int rows) {
  if (!p->runs.count) {
    GP_UNROLLED(r, rows) left[r] = p->left + (row + r) * p->left_stride;
    return true;
  }
  const float *const *starts = p->runs.starts + run * p->runs.stride + row;
  bool is_zero = true;
  GP_UNROLLED(r, rows) is_zero = is_zero && starts[r] == p->runs.zeros;
  GP_UNROLLED(r, rows) left[r] = starts[r] + p->runs.offset;
  return !is_zero;
}

/* `rows` and `width` are constants wherever this is inlined. */
GP_INLINE void gp_gemm_microkernel(const gp_gemm_args *p, int64_t row, int64_t panel,
                                   gp_panel_prefetch prefetch, int rows, int width) {
  const int vectors = width * GP_UNIT_VECTORS, panels = gp_divide_up(width, GP_PANEL_UNITS);
  const int64_t panel_stride = p->panel_stride;
  const float *left[GP_GEMM_ROWS], *right[GP_GEMV_PANELS];
  GP_UNROLLED(n, panels) right[n] = p->right + (panel + n) * panel_stride;
  gp_sums sums;
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);

  int64_t run = 0;
  do {
    int64_t remaining = p->depth;
    if (!gp_find_run(p, left, run, row, rows)) {
      gp_advance_all(right, panels, remaining * GP_PANEL);
      continue;
    }
    if (rows >= GP_GEMM_ROWS - 2) {
      for (; remaining >= GP_UNROLL; remaining -= GP_UNROLL) {
        GP_UNROLLED(k, GP_UNROLL) gp_gemm_step(sums, left, right, k, rows, vectors);
        GP_UNROLLED(n, panels) gp_prefetch((const float *)prefetch.next + n * panel_stride);
        prefetch.next += prefetch.step;
        GP_OPAQUE(prefetch.next);
        gp_advance_all(left, rows, GP_UNROLL);
        gp_advance_all(right, panels, GP_UNROLL * GP_PANEL);
      }
    }
    for (; remaining > 0; remaining--) {
      gp_gemm_step(sums, left, right, 0, rows, vectors);
      gp_advance_all(left, rows, 1);
      gp_advance_all(right, panels, GP_PANEL);
    }
  } while (++run < p->runs.count);
  gp_write_tile(p, sums, row, panel * GP_PANEL, rows, vectors);
}

typedef void gp_microkernel(const gp_gemm_args *, int64_t row, int64_t panel, gp_panel_prefetch);

#define GP_FITS(rows, width) (rows <= GP_TALLEST(width) && width <= GP_GEMV_PANELS * GP_PANEL_UNITS)
#define GP_DEFINE_MICROKERNEL(rows, width)                                          \
  static void gp_gemm_##rows##x##width(const gp_gemm_args *p, int64_t r, int64_t c, \
                                       gp_panel_prefetch prefetch) {                \
    if (!GP_FITS(rows, width)) __builtin_trap();                                    \
    gp_gemm_microkernel(p, r, c, prefetch, rows, width);                            \
  }
#define GP_LIST_MICROKERNEL(rows, width) [rows][width] = gp_gemm_##rows##x##width,

/* clang-format off */
/* These are the sizes of all instruction sets. Seven rows are done as four and three. */
#define GP_MICROKERNELS(X)                \
  X(1, 1) X(1, 2) X(1, 3) X(1, 4) X(1, 8) \
  X(2, 1) X(2, 2) X(2, 3) X(2, 4)         \
  X(3, 1) X(3, 2) X(3, 3) X(3, 4)         \
  X(4, 1) X(4, 2) X(4, 3)                 \
  X(5, 1) X(5, 2) X(5, 3)                 \
  X(6, 1) X(6, 2) X(6, 3)                 \
  X(8, 1) X(8, 2) X(8, 3)
/* clang-format on */

_Static_assert(GP_GEMM_ROWS <= 8 && GP_GEMM_WIDTH <= 3 && GP_GEMV_PANELS * GP_PANEL_UNITS <= 8,
               "a size has no microkernel");

GP_MICROKERNELS(GP_DEFINE_MICROKERNEL)
static gp_microkernel *const gp_microkernels[9][9] = {GP_MICROKERNELS(GP_LIST_MICROKERNEL)};

static inline int gp_next_height(int64_t rows, int tallest) {
  int height = tallest;
  /* A low tile cannot hide the latency of its FMAs, so the last two share what is left. */
  if (rows < tallest + gp_smaller(tallest, 4)) height = rows > tallest ? (rows + 1) / 2 : rows;
  return height == 7 ? 4 : height; /* there is no microkernel of seven rows */
}

/* Only the last tile may end within a panel. */
static inline int gp_next_width(int64_t rows, int64_t units) {
  int widest = GP_WIDEST(rows) * GP_PANEL_UNITS;
  if (units == 4 && widest == 3) return 2; /* as above, the last two tiles share what is left */
  if (units == 3) return 3;
  if (units >= widest) return widest;
  return units >= 4 ? 4 : units; /* there is none of five to seven units */
}

/* A panel comes from memory once and then serves every row, so each tile prefetches its share of
 * the next. */
void gp_gemm(const gp_gemm_args *p, int64_t rows, int64_t columns, const float *after) {
  const int64_t units = gp_divide_up(columns, GP_COLUMN_UNIT);
  const int32_t tiles = gp_larger(gp_divide_up(rows, GP_GEMM_ROWS), GP_UNROLL);
  const int64_t step = (GP_UNROLL * GP_LINE_BYTES + tiles - 1) / tiles;
  const int64_t turns = p->depth / GP_UNROLL * gp_larger(p->runs.count, 1);
  for (int64_t unit = 0, width; unit < units; unit += width) {
    width = gp_next_width(rows, units - unit);
    const int tallest = GP_TALLEST(width);
    const float *next = p->right + (unit + width) / GP_PANEL_UNITS * p->panel_stride;
    gp_panel_prefetch prefetch = {.next = (const char *)(unit + width < units ? next : after),
                                  .step = step};
    for (int64_t row = 0, height; row < rows; row += height) {
      height = gp_next_height(rows - row, tallest);
      if (p->prefetcher) gp_prefetch_some(p->prefetcher);
      gp_microkernels[height][width](p, row, unit / GP_PANEL_UNITS, prefetch);
      prefetch.next += turns * step;
    }
  }
}
