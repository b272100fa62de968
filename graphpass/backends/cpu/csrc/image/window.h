/* Convolutions and pools slide a window over an image. Along one axis, tap t of position p reads it
 * at p * stride - pad + t * dilation. This mirrors graphpass/backends/cpu/families/windows.py. */
#pragma once

#include "view.h"

enum { GP_Y, GP_X }; /* In 1-D the height is 1. */

typedef enum { GP_EXPLICIT, GP_SAME_UPPER, GP_SAME_LOWER } gp_padding;

typedef struct {
  int size[2], strides[2], dilations[2], pads_before[2], pads_after[2], output_padding[2];
  gp_padding padding;
  bool rounds_up;
} gp_window;

static int64_t gp_extent(const gp_window *window, int axis) {
  return (window->size[axis] - 1) * (int64_t)window->dilations[axis] + 1;
}

static int64_t gp_taps(const gp_window *window) {
  return window->size[GP_Y] * (int64_t)window->size[GP_X];
}

/* Returns the number of positions, which may be negative, and leaves the pad before the first. Both
 * are as in onnxruntime. */
static int64_t gp_count_positions(const gp_window *window, int axis, int64_t input, int64_t *pad) {
  const int64_t stride = window->strides[axis], extent = gp_extent(window, axis);
  if (window->padding != GP_EXPLICIT) {
    const int64_t size = gp_divide_up(input, stride),
                  padding = (size - 1) * stride + extent - input;
    *pad = gp_larger(padding + (window->padding == GP_SAME_LOWER), 0) / 2;
    return size;
  }
  *pad = window->pads_before[axis];
  const int64_t slack = input + *pad + window->pads_after[axis] - extent;
  int64_t size = slack / stride + 1; /* a negative slack rounds towards zero */
  if (window->rounds_up && slack % stride > 0) size++;
  return window->rounds_up && (size - 1) * stride >= input + *pad ? size - 1 : size;
}

/* In a transposed convolution, the positions are those of the input, and add to the output. */
static int64_t gp_transposed_size(const gp_window *window, int axis, int64_t input) {
  return (input - 1) * window->strides[axis] + gp_extent(window, axis) - window->pads_before[axis] -
         window->pads_after[axis] + window->output_padding[axis];
}
