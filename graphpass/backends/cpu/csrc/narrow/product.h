/* The narrow matrix product that all families share. format.h describes its operands. */
#pragma once

#include "narrow/rounding.h"
#include "product/product.h"

typedef struct {
  gp_narrow_format format; /* of the whole depth, or of each run */
  bool has_dot_product;
  /* A right operand that is not in panels has lines this far apart, and each block at an offset. */
  int64_t line_stride;
  const int32_t *offsets;
} gp_narrowing;

static gp_narrowing gp_narrowing_of(const gp_state *state, gp_narrow_format format) {
  return (gp_narrowing){
      .format = format, .has_dot_product = state->has_dot_product, .line_stride = GP_PANEL};
}

#define gp_narrow_gemm GP_EXTERN(gp_narrow_gemm)

/* It is like gp_gemm, with each word in the place of a float. It ignores the depth of `p`, and
 * its bias if it accumulates. */
void gp_narrow_gemm(const gp_gemm_args *p, const gp_narrowing *, int64_t rows, int64_t columns);
