/* A ConvInteger with constant weights, and the Cast of its sums to float32. In 1-D the height is 1.
 */
#pragma once

#include "kernel.h"
#include "product/panel.h"

typedef struct {
  int slots[4]; /* the image, the weights, and the zero point of each */
  bool has_small_weights, weights_were_unsigned;
  int spatial_axes;
  int64_t channels, filters;
  int64_t size[2], strides[2], dilations[2], pads_before[2], pads_after[2];
} gp_intconv_parameters;

OrtStatus *GP_EXTERN(gp_run_intconv)(gp_call *);
