/* A layer with subnormal weights is first computed with those taken for zero: see subnormals.h. */
#pragma once

#include "region/taps.h"
#include "simd/subnormals.h"

/* Returns whether the results hold. */
static bool gp_compute_flushed(const gp_piece *piece) {
  const gp_step *step = piece->step;
  const gp_image *source = &piece->source, *result = &piece->result;
  const gp_range read = gp_pixels_of(source, step->rows_read(step, piece->rows));
  const float largest = gp_largest_magnitude(gp_pixel(source, 0, read.first), source->channels,
                                             gp_length(read), source->pitch);
  const int64_t terms = gp_taps(&step->stage->window) * source->channels / step->stage->groups;
  const float least = gp_least_safe_sum(terms, largest, step->stage->largest_weight);
  if (!least) return false;

  const uint32_t mode = gp_start_flushing();
  step->compute(piece);
  gp_set_float_mode(mode);
  const gp_range pixels = gp_pixels_of(result, piece->rows);
  for (int64_t pixel = pixels.first; pixel < pixels.end; pixel++) {
    const float *sums = gp_pixel(result, 0, pixel) + piece->channels.first;
    if (!gp_all_at_least(sums, gp_length(piece->channels), least)) return false;
  }
  gp_trace("region/flushed");
  return true;
}

static void gp_compute_piece(const gp_piece *piece) {
  if (piece->step->stage->largest_weight && gp_compute_flushed(piece)) return;
  piece->step->compute(piece);
}
