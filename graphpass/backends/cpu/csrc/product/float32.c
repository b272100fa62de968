/* The product of floats has a microkernel for every height, so that no work is wasted. Its widths
 * are in column units, and only the last tile may end within a panel. */
#include "product/tiles.h"

enum { GP_PANEL_UNITS = GP_PANEL / GP_COLUMN_UNIT };

GP_INLINE void gp_advance_all(const float **pointers, int count, int64_t step) {
  GP_UNROLLED(i, count) {
    pointers[i] += step;
    GP_OPAQUE(pointers[i]);
  }
}

GP_INLINE void gp_float32_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int width) {
  const int vectors = width * GP_COLUMN_UNIT / GP_LANES,
            panels = gp_divide_up(width, GP_PANEL_UNITS);
  const int64_t panel_stride = p->panel_stride, step = gp_smaller(t->step, GP_LINE_BYTES);
  const char *next = t->next;
  const float *left[GP_GEMM_ROWS], *right[GP_GEMV_PANELS];
  GP_UNROLLED(n, panels) right[n] = t->right + n * panel_stride;
  gp_sums sums;
  gp_clear_sums(sums, rows, vectors);

  int64_t run = 0;
  do {
    int64_t remaining = p->depth;
    if (!gp_find_run(p, left, run, t->row, rows, rows)) {
      gp_advance_all(right, panels, remaining * GP_PANEL);
      continue;
    }
    if (rows >= GP_GEMM_ROWS - 2) {
      for (; remaining >= GP_UNROLL; remaining -= GP_UNROLL) {
        GP_UNROLLED(k, GP_UNROLL) gp_float_step(sums, left, right, k, rows, vectors, ORT_FLOAT);
        GP_UNROLLED(n, panels) gp_prefetch((const float *)next + n * panel_stride);
        next += step;
        GP_OPAQUE(next);
        gp_advance_all(left, rows, GP_UNROLL);
        gp_advance_all(right, panels, GP_UNROLL * GP_PANEL);
      }
    }
    for (; remaining > 0; remaining--) {
      gp_float_step(sums, left, right, 0, rows, vectors, ORT_FLOAT);
      gp_advance_all(left, rows, 1);
      gp_advance_all(right, panels, GP_PANEL);
    }
  } while (++run < p->runs.count);
  t->next = next;
  gp_write_tile(p, t, sums, rows, vectors, vectors * GP_LANES);
}

/* A tile has at most the sums of the largest. Three units are taken at once where they are the
 * last. */
#define GP_FLOAT_WIDEST(rows) (GP_WIDEST(rows) * GP_PANEL_UNITS)
#define GP_FLOAT_TILE(rows, width)                                                     \
  (rows <= GP_GEMM_ROWS && rows * width <= GP_GEMM_ROWS * GP_STRIP / GP_COLUMN_UNIT && \
   (width <= GP_FLOAT_WIDEST(rows) || width == 3))
GP_DEFINE_TILING(gp_float32_tiling, gp_float32_microkernel, GP_COLUMN_UNIT, GP_FLOAT_TILE,
                 GP_FLOAT_WIDEST);

const gp_product GP_EXTERN(gp_float32) = {
    .tiling = &gp_float32_tiling, .bits = 32, .is_sliced = true};
