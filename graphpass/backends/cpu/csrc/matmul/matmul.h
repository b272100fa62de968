/* A matmul multiplies a tensor by a constant matrix, which the model stores in panels. */
#pragma once

#include "product/formats.h"

typedef struct {
  int64_t depth, columns;
  const gp_product *product;
  bool runs_backwards;
  /* A plain epilogue has one store, and does no more than add its other load and take a Relu. */
  bool is_plain, adds, has_relu;
} gp_matmul_parameters;
