/* A convolution takes an image in ONNX's own layout, constant weights and perhaps a bias. */
#pragma once

#include "product/formats.h"

/* The two axes are height and width. A 1-D convolution has a height of 1. */
typedef struct {
  int spatial_axes, in_channels, out_channels, groups;
  bool is_transposed;
  int window[2], strides[2], dilations[2], pads_before[2], pads_after[2], output_padding[2];
  bool in_panels;            /* whether the filters are packed in panels */
  const gp_product *product; /* if it is quantized, each filter is a row of it instead */
  int winograd_lanes;        /* Winograd is used on vectors of up to this many floats. */
  bool flush_subnormals;
} gp_conv_parameters;

OrtStatus *GP_EXTERN(gp_run_conv)(gp_call *);
