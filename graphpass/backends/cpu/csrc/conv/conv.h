/* A convolution takes an image in ONNX's own layout, constant weights and perhaps a bias. */
#pragma once

#include "image/window.h"
#include "product/formats.h"

typedef struct {
  int spatial_axes, in_channels, out_channels, groups;
  bool is_transposed;
  gp_window window;
  bool in_panels;            /* whether the filters are packed in panels */
  const gp_product *product; /* if it is quantized, each filter is a row of it instead */
  int winograd_lanes;        /* Winograd is used on vectors of up to this many floats. */
  bool flush_subnormals;
} gp_conv_parameters;
