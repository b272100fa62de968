/* A layer is a step with weights and perhaps a bias. It keeps the bias at the start of `kept`. */
#pragma once

#include "region/taps.h"

enum {
  GP_LEAST_PIXELS = 48, /* for weights that stay in the cache */
  GP_LEAST_PIXELS_UNCACHED = 192,
  GP_CACHED_WEIGHTS = 1 << 16, /* they share the level 2 cache with the bands of a chain */
};

static const float *gp_weights(const gp_step *step) { return (const float *)step->tensor->data; }

/* The bias is padded with zeros, so that a vector can start at any channel. */
static int64_t gp_bias_floats(const gp_step *step) {
  return gp_round_up(step->image.channels, GP_PANEL) + GP_PANEL;
}

static void gp_keep_bias(const gp_piece *piece) {
  const gp_step *step = piece->step;
  memset(piece->kept, 0, gp_bias_floats(step) * sizeof(float));
  if (step->bias) memcpy(piece->kept, step->bias->data, step->image.channels * sizeof(float));
}

/* Returns NULL if there is nothing to clamp. */
static const float *gp_bounds(const gp_step *step) {
  const float *bounds = step->stage->bounds;
  return bounds[0] == -INFINITY && bounds[1] == INFINITY ? NULL : bounds;
}

/* The weights have to be `matrices` in panels, each with these columns and `depth` lines. */
static const char *gp_measure_layer(gp_step *step, const gp_call *call, int64_t matrices,
                                    int64_t depth, int64_t columns) {
  const gp_indices operands = step->stage->operands;
  if (gp_smaller(step->image.size[GP_Y], step->image.size[GP_X]) <= 0)
    return "the input of a convolution is smaller than its window";
  step->tensor = &call->inputs[operands.items[0]];
  step->bias = operands.count > 1 ? &call->inputs[operands.items[1]] : NULL;
  step->weights = matrices * depth * gp_round_up(columns, GP_PANEL);
  if (!gp_find_factors(&step->packing, step->tensor, step->weights) ||
      (step->bias && gp_size(&step->bias->shape) != step->image.channels))
    return "the weights of a convolution do not fit it";
  step->cost = depth;
  step->least_pixels =
      step->weights > GP_CACHED_WEIGHTS ? GP_LEAST_PIXELS_UNCACHED : GP_LEAST_PIXELS;
  step->kept_floats = gp_bias_floats(step);
  step->prepare = gp_keep_bias;
  return NULL;
}
