/* test_products.py calls each product through these functions, with no model. */
#pragma once

#include "product/tiles.h"
#include "simd/dot.h"

/* The test's class `Call` has the same members. */
typedef struct {
  int64_t rows, columns, depth, slice, result_stride, accumulates, widens, form;
  int64_t runs, bits, block, rounds_left, all_columns;
  const void *left, *right, *offsets, *bias, *bounds, *terms, *row_factors, *column_factors;
  const void *scales, *zeros, *left_scales, *left_sums;
  float *result, *scratch;
} call;

/* Adds what every product takes from the call, and notes which of its tiles run. */
void run(const call *, gp_gemm_args);
