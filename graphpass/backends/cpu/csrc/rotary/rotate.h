/* Turning the pairs of channels that are half a head apart. */
#pragma once

#include "simd/vector.h"

/* The second half has its own angles `apart` items after those of the first. `to` is not `x`. */
static void gp_rotate(float *to, const float *x, const float *cos, const float *sin, int64_t half,
                      int64_t apart) {
  const float *y = x + half;
  int64_t i = 0;
  for (; i + GP_LANES <= half; i += GP_LANES) {
    const gp_f32 first = gp_read(x + i), second = gp_read(y + i);
    gp_write(to + i, first * gp_read(cos + i) - second * gp_read(sin + i));
    gp_write(to + half + i, second * gp_read(cos + apart + i) + first * gp_read(sin + apart + i));
  }
  for (; i < half; i++) {
    to[i] = x[i] * cos[i] - y[i] * sin[i];
    to[half + i] = y[i] * cos[apart + i] + x[i] * sin[apart + i];
  }
}
