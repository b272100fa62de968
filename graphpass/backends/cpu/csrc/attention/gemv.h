/* The product of a few rows with a matrix that is read where it lies, once. The matrix is taken a
 * band of its dense lines at a time, and a band serves every row while it is in the cache.
 *
 * The lines of a band are far apart, and the next band has the line after each. The CPU's own
 * prefetcher then follows several streams at once, which is faster than asking for the lines. */
#pragma once

#include "simd/shuffle.h"
#include "view.h"

enum { GP_BAND = 4 }; /* the rows of a matrix that are added up at once */

/* result[r][c] = sum over k of left[r][k] * matrix[k * down + c * across], where one of the two
 * steps is 1. It writes whole vectors. */
typedef struct {
  const float *left;
  int64_t left_stride, rows;
  const float *matrix;
  int64_t down, across, depth, columns;
  float *result;
  int64_t result_stride;
} gp_gemv_args;

/* The lines are columns, and a band has one for each lane. A result is the dot product with one. */
static void gp_gemv_by_columns(const gp_gemv_args *p) {
  const int64_t depth = p->depth, whole = depth / GP_LANES * GP_LANES;
  const int64_t gap = gp_divide_up(p->columns, GP_LANES);
  for (int64_t first = 0; first < gap; first++) {
    const float *lines[GP_LANES];
    GP_UNROLLED(n, GP_LANES)
      lines[n] = p->matrix + gp_smaller(first + n * gap, p->columns - 1) * p->across;
    for (int64_t r = 0; r < p->rows; r++) {
      const float *left = p->left + r * p->left_stride;
      gp_f32 sums[GP_LANES];
      GP_UNROLLED(n, GP_LANES) sums[n] = gp_splat(0);
      for (int64_t k = 0; k < whole; k += GP_LANES) {
        const gp_f32 items = gp_read(left + k);
        GP_UNROLLED(n, GP_LANES) sums[n] = gp_fma(items, gp_read(lines[n] + k), sums[n]);
      }
      if (whole < depth) {
        const gp_f32 items = gp_read_part(left + whole, depth - whole);
        GP_UNROLLED(n, GP_LANES)
          sums[n] = gp_fma(items, gp_read_part(lines[n] + whole, depth - whole), sums[n]);
      }
      const gp_f32 dots = gp_sums_of_lanes(sums);
      float *result = p->result + r * p->result_stride + first;
      if (gap == 1) gp_write(result, dots);
      else
        GP_UNROLLED(n, GP_LANES) result[n * gap] = dots[n];
    }
  }
}

/* Adds `height` lines, `gap` apart, to every result. The height is a constant wherever this is
 * inlined. */
GP_INLINE void gp_add_lines(const gp_gemv_args *p, int64_t first, int64_t gap, int height) {
  const int64_t columns = p->columns, whole = columns / GP_LANES * GP_LANES;
  const float *lines[GP_BAND];
  GP_UNROLLED(n, height) lines[n] = p->matrix + (first + n * gap) * p->down;
  for (int64_t r = 0; r < p->rows; r++) {
    float *result = p->result + r * p->result_stride;
    gp_f32 items[GP_BAND];
    GP_UNROLLED(n, height) items[n] = gp_splat(p->left[r * p->left_stride + first + n * gap]);
    for (int64_t c = 0; c < whole; c += GP_LANES) {
      gp_f32 sum = gp_splat(0);
      GP_UNROLLED(n, height) sum = gp_fma(items[n], gp_read(lines[n] + c), sum);
      gp_write(result + c, gp_read(result + c) + sum);
    }
    if (whole < columns) {
      gp_f32 sum = gp_splat(0);
      GP_UNROLLED(n, height)
        sum = gp_fma(items[n], gp_read_part(lines[n] + whole, columns - whole), sum);
      gp_write(result + whole, gp_read(result + whole) + sum);
    }
  }
}

/* The lines are rows of the matrix. A result is a weighted sum of them. */
static void gp_gemv_by_rows(const gp_gemv_args *p) {
  const int64_t gap = p->depth / GP_BAND;
  for (int64_t r = 0; r < p->rows; r++)
    for (int64_t c = 0; c < p->columns; c += GP_LANES)
      gp_write(p->result + r * p->result_stride + c, gp_splat(0));
  for (int64_t k = 0; k < gap; k++) gp_add_lines(p, k, gap, GP_BAND);
  for (int64_t k = gap * GP_BAND; k < p->depth; k++) gp_add_lines(p, k, 0, 1);
}

static void gp_gemv(const gp_gemv_args *p) {
  if (p->across == 1) gp_gemv_by_rows(p);
  else gp_gemv_by_columns(p);
}
