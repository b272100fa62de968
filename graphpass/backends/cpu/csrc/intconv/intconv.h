/* A ConvInteger with constant weights, and the Cast of its sums to float32. */
#pragma once

#include "conv/conv.h"

typedef struct {
  bool has_small_weights, weights_were_unsigned;
  gp_conv_parameters conv;
} gp_intconv_parameters;
