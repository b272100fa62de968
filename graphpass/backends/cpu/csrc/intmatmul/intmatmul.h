/* A MatMulInteger with constant weights, and the Cast of its sums to float32. */
#pragma once

#include "product/formats.h"

typedef struct {
  bool has_small_weights, weights_were_unsigned;
  int64_t depth, columns;
} gp_intmatmul_parameters;
