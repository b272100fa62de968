/* The matrix product that all families share. */
#pragma once

#include "gemm/panel.h"
#include "simd/prefetch.h"
#include "simd/tuning.h"

enum {
  GP_PANEL_VECTORS = GP_PANEL / GP_LANES,
  GP_COLUMN_UNIT = GP_LANES > 8 ? GP_LANES : 8, /* results are written in multiples of this */
  GP_UNROLL = 4,              /* the steps of depth in one turn of a microkernel's loop */
  GP_TASK_PRODUCTS = 1 << 19, /* the multiply-adds for which waking a thread pays */
};

_Static_assert(GP_PANEL % GP_LANES == 0, "a panel is whole vectors");
_Static_assert(GP_PANEL * sizeof(float) == GP_LINE_BYTES, "a row of a panel is one cache line");

/* The rows of an indirect left operand are scattered in runs of equal depth, as the taps of a
 * convolution are. Run i of row r is at starts[i * stride + r] + offset. */
typedef struct {
  const float *const *starts;
  int64_t count, stride, offset;
  const float *zeros; /* a tile skips a run that starts here in all of its rows */
} gp_runs;

/* result[r][c] (+)= sum over k of left[r][k] * right[k][c] */
typedef struct {
  const float *left;
  int64_t left_stride;
  gp_runs runs; /* if there are any, they replace `left`, and `depth` is that of each */
  const float *right;
  int64_t panel_stride;
  int64_t depth;
  float *result;
  int64_t result_stride;
  bool accumulates;
  /* Each of these may be NULL. */
  const float *bias;   /* is added to each row, and read in whole column units */
  const float *bounds; /* the lowest and the highest result */
  gp_prefetcher *prefetcher;
} gp_gemm_args;

/* A later tile will need these panels from memory. A microkernel asks for `step` bytes more of each
 * in every turn of its loop. */
typedef struct {
  const char *next;
  int64_t step;
} gp_panel_prefetch;

/* The registers hold a tile of this many panels for this many rows. */
#define GP_WIDEST(rows)                                                 \
  ((rows) == 1                                         ? GP_GEMV_PANELS \
   : (rows) * 2 <= GP_GEMM_ROWS && GP_GEMM_PANELS == 1 ? 2              \
                                                       : GP_GEMM_PANELS)

#define gp_gemm GP_EXTERN(gp_gemm)

/* Computes whole column units, so the result needs space for them. The caller will read the panels
 * at `after` next, which are prefetched. */
void gp_gemm(const gp_gemm_args *p, int64_t rows, int64_t columns, const float *after);

/* Spreads the footprints over the tiles of this many results. Returns NULL if they are empty. */
static gp_prefetcher *gp_prefetch_during(gp_prefetcher *prefetcher, const gp_footprint *footprints,
                                         int count, int64_t results) {
  gp_prefetch_reset(prefetcher);
  for (int i = 0; i < count; i++) gp_prefetch_add(prefetcher, footprints[i]);
  if (!prefetcher->count) return NULL;
  gp_prefetch_set_rate(prefetcher, gp_divide_up(results, GP_GEMM_ROWS * GP_GEMM_PANELS * GP_PANEL));
  return prefetcher;
}
