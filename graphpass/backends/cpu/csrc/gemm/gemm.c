/* The microkernel of a matrix product keeps a tile of results in registers. A tile is a few rows
 * high and a few whole panels wide, and each size has a microkernel of its own. */
#include "gemm/gemm.h"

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

/* `rows` and `panels` are constants wherever this is inlined. */
GP_INLINE void gp_gemm_microkernel(const gp_gemm_args *p, int64_t row, int64_t panel,
                                   gp_panel_prefetch prefetch, int rows, int panels) {
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t panel_stride = p->panel_stride;
  const float *left[GP_GEMM_ROWS], *right[GP_GEMV_PANELS];
  GP_UNROLLED(r, rows) left[r] = p->left + (row + r) * p->left_stride;
  GP_UNROLLED(n, panels) right[n] = p->right + (panel + n) * panel_stride;
  int64_t remaining = p->depth;
  gp_sums sums;
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);

  if (rows >= GP_GEMM_ROWS - 2 && panels <= GP_GEMM_PANELS) {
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

  const int64_t result_stride = p->result_stride;
  float *result = p->result + row * result_stride + panel * GP_PANEL;
  if (p->accumulates)
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, vectors) sums[r][v] += gp_read(result + r * result_stride + v * GP_LANES);
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, vectors) gp_write(result + r * result_stride + v * GP_LANES, sums[r][v]);
}

typedef void gp_microkernel(const gp_gemm_args *, int64_t row, int64_t panel, gp_panel_prefetch);

#define GP_FITS(rows, panels) (rows <= GP_GEMM_ROWS && panels <= GP_WIDEST(rows))
#define GP_DEFINE_MICROKERNEL(rows, panels)                                          \
  static void gp_gemm_##rows##x##panels(const gp_gemm_args *p, int64_t r, int64_t c, \
                                        gp_panel_prefetch prefetch) {                \
    if (!GP_FITS(rows, panels)) __builtin_trap();                                    \
    gp_gemm_microkernel(p, r, c, prefetch, rows, panels);                            \
  }
#define GP_LIST_MICROKERNEL(rows, panels) [rows][panels] = gp_gemm_##rows##x##panels,

/* clang-format off */
/* These are the sizes of all instruction sets. Seven rows are done as four and three. */
#define GP_MICROKERNELS(X)                \
  X(1, 1) X(1, 2) X(1, 3) X(1, 4) X(1, 8) \
  X(2, 1) X(2, 2) X(2, 3)                 \
  X(3, 1) X(3, 2) X(3, 3)                 \
  X(4, 1) X(4, 2) X(4, 3)                 \
  X(5, 1) X(5, 2) X(5, 3)                 \
  X(6, 1) X(6, 2) X(6, 3)                 \
  X(8, 1) X(8, 2) X(8, 3)
/* clang-format on */

_Static_assert(GP_GEMM_ROWS <= 8 && GP_GEMM_PANELS <= 3 && GP_GEMV_PANELS <= 8,
               "a size has no microkernel");

GP_MICROKERNELS(GP_DEFINE_MICROKERNEL)
static gp_microkernel *const gp_microkernels[9][9] = {GP_MICROKERNELS(GP_LIST_MICROKERNEL)};

static inline int gp_next_height(int64_t rows) {
  int height = GP_GEMM_ROWS;
  /* A low tile cannot hide the latency of its FMAs, so the last two share what is left. */
  if (rows < GP_GEMM_ROWS + 4) height = rows > GP_GEMM_ROWS ? (rows + 1) / 2 : rows;
  return height == 7 ? 4 : height; /* there is no microkernel of seven rows */
}

static inline int gp_next_width(int64_t rows, int64_t panels) {
  int widest = GP_WIDEST(rows);
  if (panels == 4 && widest == 3) return 2; /* as above, the last two tiles share what is left */
  if (panels >= widest) return widest;
  return panels >= 4 ? 4 : panels; /* there is none of five to seven panels */
}

/* A panel comes from memory once and then serves every row, so each tile prefetches its share of
 * the next. */
void gp_gemm(const gp_gemm_args *p, int64_t rows, int64_t columns, const float *after) {
  const int64_t panels = gp_divide_up(columns, GP_PANEL);
  const int64_t step = gp_divide_up(GP_UNROLL * GP_LINE_BYTES,
                                    gp_larger(gp_divide_up(rows, GP_GEMM_ROWS), GP_UNROLL));
  for (int64_t panel = 0, width; panel < panels; panel += width) {
    width = gp_next_width(rows, panels - panel);
    const float *next =
        panel + width < panels ? p->right + (panel + width) * p->panel_stride : after;
    gp_panel_prefetch prefetch = {.next = (const char *)next, .step = step};
    for (int64_t row = 0, height; row < rows; row += height) {
      height = gp_next_height(rows - row);
      if (p->prefetcher) gp_prefetch_some(p->prefetcher);
      gp_microkernels[height][width](p, row, panel, prefetch);
      prefetch.next += p->depth / GP_UNROLL * step;
    }
  }
}
