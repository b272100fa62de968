/* These products have weights in 16 bits, which are widened to float32.
 *
 * A few rows take as long as reading the weights does, and widen them in registers. Of more, the
 * first tile does so too, and leaves the slice for the product of floats. */
#include "product/tiles.h"

enum {
  GP_HALF_ROWS = GP_LANES == 16 ? 4 : GP_GEMM_ROWS,
  GP_HALF_PANELS = GP_GEMV_PANELS < 4 ? GP_GEMV_PANELS
                                      : 4, /* the most that are read side by side */
  GP_LEAST_HALF_PANELS = GP_LANES == 16 ? GP_HALF_PANELS : 1,
};

/* Panels beyond the result repeat its last. The next ones are prefetched in order. */
GP_INLINE void gp_half_tile(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int panels, int type,
                            bool keeps) {
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t depth = p->depth, last = (t->columns - 1) / GP_PANEL;
  const uint16_t *next = (const uint16_t *)t->next;
  const float *left[GP_MAX_TILE], *right[GP_MAX_TILE], *wide[GP_MAX_TILE];
  gp_find_rows(p, left, t->row, rows, rows);
  GP_UNROLLED(n, panels) {
    right[n] = t->right + gp_smaller(n, last) * p->panel_stride;
    if (keeps) wide[n] = p->widened + n * depth * GP_PANEL;
  }
  gp_sums sums;
  gp_clear_sums(sums, rows, vectors);
  for (int64_t k = 0; k < depth; k++) {
    GP_UNROLLED(n, (panels + 1) / 2) gp_prefetch(next + (k * panels + 2 * n) * GP_PANEL);
    GP_UNROLLED(v, keeps * vectors)
      gp_write((float *)wide[0] + k * GP_PANEL + gp_across(v, depth * GP_PANEL),
               gp_read_line(right, k, v, type));
    gp_float_step(sums, left, keeps ? wide : right, k, rows, vectors, keeps ? ORT_FLOAT : type);
  }
  gp_write_tile(p, t, sums, rows, vectors, t->columns);
}

GP_INLINE void gp_either_half_tile(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int panels,
                                   bool keeps) {
  if (p->product == &GP_EXTERN(gp_bfloat16)) gp_half_tile(p, t, rows, panels, ORT_BFLOAT16, keeps);
  else gp_half_tile(p, t, rows, panels, ORT_FLOAT16, keeps);
}

GP_INLINE void gp_half_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int panels) {
  gp_trace("matmul/halves-streamed");
  gp_either_half_tile(p, t, rows, panels, false);
}

/* The product has to have a whole tile of rows. */
static int64_t gp_widen_halves(const gp_gemm_args *p, gp_gemm_tile *t, int64_t first) {
  gp_trace("matmul/halves-widened");
  gp_either_half_tile(p, t, GP_GEMM_ROWS, GP_GEMM_PANELS, true);
  return GP_GEMM_ROWS;
}

#define GP_HALF_WIDEST(rows) (GP_LANES == 16 || rows == 1 ? GP_HALF_PANELS : GP_WIDEST(rows))
#define GP_HALF_TILE(rows, panels)                                                             \
  (rows <= GP_HALF_ROWS && panels >= GP_LEAST_HALF_PANELS && panels <= GP_HALF_WIDEST(rows) && \
   panels != 3)
GP_DEFINE_TILING(gp_half_tiling, gp_half_microkernel, GP_PANEL, GP_HALF_TILE, GP_HALF_WIDEST);

const gp_product GP_EXTERN(gp_float16) = {
    .tiling = &gp_half_tiling, .bits = 16, .widen = gp_widen_halves};
const gp_product GP_EXTERN(gp_bfloat16) = {
    .tiling = &gp_half_tiling, .bits = 16, .widen = gp_widen_halves};
