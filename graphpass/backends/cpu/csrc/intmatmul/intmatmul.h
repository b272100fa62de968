/* A MatMulInteger with constant weights, and the Cast of its sums to float32. */
#pragma once

#include "kernel.h"
#include "product/panel.h"

typedef struct {
  int slots[4]; /* the tensor, the weights, and the zero point of each */
  bool has_small_weights, weights_were_unsigned;
  int64_t depth, columns;
} gp_intmatmul_parameters;

OrtStatus *GP_EXTERN(gp_run_intmatmul)(gp_call *);
