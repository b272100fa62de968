/* A dense convolution is a matrix product. Each row of its left operand is the window of one pixel,
 * [y][x][channel], and is gathered into the scratch. A 1x1 window is the source's pixel itself. */
#pragma once

#include "region/layer.h"

enum {
  GP_DIRECT_ROWS = 96,
  GP_GATHERED_FLOATS = 1 << 12, /* shallow windows come in larger blocks, up to this size */
  GP_DIRECT_DEPTH = 384,
};

static int64_t gp_group_channels(const gp_step *step) {
  return gp_source(step)->channels / step->stage->groups;
}

static int64_t gp_depth(const gp_step *step) {
  return gp_taps(&step->stage->window) * gp_group_channels(step);
}

static bool gp_is_pointwise(const gp_step *step) {
  return gp_taps(&step->stage->window) == 1 && !step->pads[GP_Y] && !step->pads[GP_X] &&
         step->stage->window.strides[GP_Y] == 1 && step->stage->window.strides[GP_X] == 1 &&
         gp_same_pixels(&step->image, gp_source(step));
}

static int64_t gp_block_rows(const gp_step *step) {
  return gp_round_up(gp_larger(GP_DIRECT_ROWS, GP_GATHERED_FLOATS / gp_depth(step)), GP_GEMM_ROWS);
}

static int64_t gp_windows_floats(const gp_step *step) {
  if (gp_is_pointwise(step)) return 0;
  return gp_block_rows(step) * gp_pitch_for(gp_depth(step)) + GP_PANEL;
}

/* Writes up to a vector more, so a block is gathered from its start to its end. */
GP_INLINE void gp_copy_vectors(float *to, const float *from, int64_t count) {
  for (int64_t i = 0; i < count; i += GP_LANES) {
    GP_OPAQUE(i); /* or the loop becomes a call of memcpy, which is slow for short rows */
    gp_write(to + i, from ? gp_read(from + i) : gp_splat(0));
  }
}

/* Gathers the windows of the pixels `xs` in one row of the result. */
GP_OUT_OF_LINE void gp_gather_row(const gp_piece *piece, int64_t row, gp_range xs, int64_t channel,
                                  float *to, int64_t stride) {
  const gp_step *step = piece->step;
  const gp_window *window = &step->stage->window;
  const gp_window_row top = gp_window_row_at(step, row);
  const int64_t height = window->size[GP_Y], width = window->size[GP_X];
  const int64_t channels = gp_group_channels(step), line = width * channels;
  const int64_t across = window->dilations[GP_X] * piece->source.pitch;
  const int64_t down = window->dilations[GP_Y] * piece->source.size[GP_X] * piece->source.pitch;
  const int64_t last_inside = piece->source.size[GP_X] - gp_extent(window, GP_X);
  const bool has_whole_lines = across == channels && gp_length(top.taps) == height;
  for (int64_t x = xs.first; x < xs.end; x++, to += stride) {
    const int64_t left = gp_origin(step, GP_X, x);
    const float *corner = gp_pixel(&piece->source, top.row, left) + channel;
    if (has_whole_lines && left >= 0 && left <= last_inside) {
      for (int64_t ty = 0; ty < height; ty++)
        gp_copy_vectors(to + ty * line, corner + ty * down, line);
      continue;
    }
    const gp_range inside = gp_taps_inside(step, GP_X, left);
    for (int64_t ty = 0; ty < height; ty++)
      for (int64_t tx = 0; tx < width; tx++) {
        float *tap = to + ty * line + tx * channels;
        if (ty >= top.taps.first && ty < top.taps.end && tx >= inside.first && tx < inside.end)
          gp_copy_vectors(tap, corner + ty * down + tx * across, channels);
        else gp_copy_vectors(tap, NULL, channels);
      }
  }
}

static void gp_gather(const gp_piece *piece, gp_range pixels, int64_t channel, int64_t stride) {
  const int64_t width = piece->result.size[GP_X];
  for (int64_t pixel = pixels.first, row = pixel / width; pixel < pixels.end; row++) {
    gp_range xs = {pixel - row * width, gp_smaller(pixels.end - row * width, width)};
    gp_gather_row(piece, row, xs, channel, piece->scratch + (pixel - pixels.first) * stride,
                  stride);
    pixel += gp_length(xs);
  }
}

/* Multiplies a slice of the depth at a time. The bias and the bounds come with the last. */
static void gp_multiply(gp_gemm_args all, int64_t rows, int64_t columns) {
  const int64_t slice = gp_part_size(all.depth, GP_DIRECT_DEPTH, GP_UNROLL);
  for (int64_t k = 0; k < all.depth; k += slice) {
    const bool is_last = k + slice >= all.depth;
    gp_gemm_args p = all;
    p.left += k;
    p.right += k * GP_PANEL;
    p.depth = gp_smaller(slice, all.depth - k);
    p.accumulates = k > 0;
    if (!is_last) p.bias = p.bounds = NULL;
    gp_gemm(&p, rows, columns, is_last ? all.right : p.right + slice * GP_PANEL);
  }
}

/* A group's last column unit may run into the next group, which is computed after it. */
static void gp_convolve_block(const gp_piece *piece, gp_range pixels, int64_t group) {
  const gp_step *step = piece->step;
  const int64_t depth = gp_depth(step), filters = step->image.channels / step->stage->groups;
  const int64_t channel = group * gp_group_channels(step), first = piece->channels.first;
  const int64_t filter = group * filters + first;
  gp_gemm_args p = {
      .left = gp_pixel(&piece->source, 0, pixels.first) + channel,
      .left_stride = piece->source.pitch,
      .right = gp_weights(step) + (group * gp_round_up(filters, GP_PANEL) + first) * depth,
      .panel_stride = depth * GP_PANEL,
      .depth = depth,
      .result = gp_pixel(&piece->result, 0, pixels.first) + filter,
      .result_stride = piece->result.pitch,
      .bias = piece->kept + filter,
      .bounds = gp_bounds(step),
  };
  if (!gp_is_pointwise(step)) {
    p.left = piece->scratch;
    p.left_stride = gp_pitch_for(depth);
    gp_gather(piece, pixels, channel, p.left_stride);
  }
  const int64_t rows = gp_length(pixels), columns = gp_smaller(filters, gp_length(piece->channels));
  const int64_t padded = gp_round_up(columns, GP_COLUMN_UNIT);
  if (filter + padded <= gp_round_up(step->image.channels, GP_COLUMN_UNIT))
    return gp_multiply(p, rows, columns);

  /* It would run into the next pixel, so it goes by way of the scratch. */
  float *to = p.result;
  p.result = piece->scratch + gp_windows_floats(step);
  p.result_stride = padded;
  gp_multiply(p, rows, columns);
  for (int64_t row = 0; row < rows; row++)
    memcpy(to + row * piece->result.pitch, p.result + row * padded, columns * sizeof(float));
}

static int64_t gp_direct_scratch(const gp_step *step) {
  const int64_t groups = step->stage->groups;
  const int64_t filters = gp_round_up(step->image.channels / groups, GP_COLUMN_UNIT);
  return gp_windows_floats(step) + (groups > 1 ? gp_block_rows(step) * filters : 0);
}

static void gp_convolve_pixels(const gp_piece *piece, gp_range pixels) {
  const int64_t block = gp_part_size(gp_length(pixels), gp_block_rows(piece->step), GP_GEMM_ROWS);
  for (int64_t first = pixels.first; first < pixels.end; first += block)
    for (int64_t group = 0; group < piece->step->stage->groups; group++)
      gp_convolve_block(piece, (gp_range){first, gp_smaller(first + block, pixels.end)}, group);
}
