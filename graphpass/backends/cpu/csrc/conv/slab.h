/* A slab is the part of an image that a box of results needs, copied out: padded, and with a plane
 * for each phase of the stride. Every tap is then a constant offset, and the convolution a product.
 */
#pragma once

#include "conv/plan.h"
#include "simd/shuffle.h"

/* Two vectors more cover what gp_zero writes, and a microkernel reads, beyond the last plane. */
static int64_t gp_slab_size(const gp_conv_plan *c) {
  if (c->is_tiny) return GP_TINY_POSITIONS * c->depth;
  return c->inputs * c->axes[GP_Y].planes * c->axes[GP_X].planes * c->plane + 2 * GP_LANES;
}

static const float *gp_image_of(const gp_conv_plan *c, const gp_conv_box *box) {
  return c->image + (box->item * c->conv->groups + box->group) * c->inputs * c->axes[GP_Y].input *
                        c->axes[GP_X].input;
}

/* Returns how far from the start of the window a tap reads. A transposed one runs backwards. */
static int32_t gp_reach(const gp_conv_plan *c, int a, int64_t tap) {
  return (c->conv->is_transposed ? c->axes[a].taps - 1 - tap : tap) * c->axes[a].dilation;
}

static void gp_list_offsets(const gp_conv_plan *c, int32_t *offsets) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  for (int64_t ty = 0; ty < y->taps; ty++)
    for (int64_t tx = 0; tx < x->taps; tx++) {
      int32_t dy = gp_reach(c, GP_Y, ty), dx = gp_reach(c, GP_X, tx), sy = y->stride,
              sx = x->stride;
      offsets[ty * x->taps + tx] =
          (dy % sy * x->planes + dx % sx) * c->inputs * c->plane + dy / sy * c->pitch + dx / sx;
    }
  int64_t taps = y->taps * x->taps;
  for (int64_t k = taps; k < c->depth; k++) offsets[k] = offsets[k - taps] + c->plane;
}

/* Finds the first and the end of the `count` indices i for which origin + i * stride is in the
 * image. */
static void gp_inside(const gp_conv_axis *axis, int64_t origin, int64_t count, int64_t range[2]) {
  range[0] = origin < 0 ? gp_smaller(gp_divide_up(-origin, axis->stride), count) : 0;
  range[1] = gp_smaller(gp_divide_up(gp_larger(axis->input - origin, 0), axis->stride), count);
}

/* May write up to a vector more, so the slab is filled from its start to its end. */
GP_INLINE void gp_zero(float *from, const float *end) {
  for (; from < end; from += GP_LANES) gp_write(from, gp_splat(0));
}

/* Lanes beyond the box are computed too. They get zeros, as leftovers might be slow subnormals. */
GP_OUT_OF_LINE void gp_fill_slab(const gp_conv_plan *c, const gp_conv_box *box, float *slab) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  const int64_t area = y->input * x->input, planes = y->planes * x->planes;
  const float *image = gp_image_of(c, box);
  float *filled = slab;
  for (int64_t plane = 0; plane < planes; plane++) {
    int64_t top = box->start[GP_Y] * y->stride + plane / x->planes - y->pad, rows[2];
    int64_t left = box->start[GP_X] * x->stride + plane % x->planes - x->pad, columns[2];
    gp_inside(y, top, box->size[GP_Y] + y->halo, rows);
    gp_inside(x, left, box->size[GP_X] + x->halo, columns);
    int64_t height = rows[1] - rows[0], length = columns[1] - columns[0];
    if (length == c->pitch && length * x->stride == y->stride * x->input) {
      length *= height; /* the rows follow each other, in the image as in the slab */
      height = 1;
    }
    const float *corner =
        image + (top + rows[0] * y->stride) * x->input + left + columns[0] * x->stride;
    for (int64_t channel = 0; length > 0 && channel < c->inputs; channel++) {
      float *to = slab + (plane * c->inputs + channel) * c->plane + rows[0] * c->pitch + columns[0];
      const float *from = corner + channel * area;
      for (int64_t row = 0; row < height; row++, to += c->pitch, from += y->stride * x->input) {
        gp_zero(filled, to);
        gp_copy_floats(to, from, x->stride, length);
        filled = to + length;
      }
    }
  }
  gp_zero(filled, slab + planes * c->inputs * c->plane + GP_LANES);
}

/* For a tiny output, the slab holds the window of each in turn. */
GP_OUT_OF_LINE void gp_gather_windows(const gp_conv_plan *c, const gp_conv_box *box, float *slab) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  const int64_t area = y->input * x->input, taps = y->taps * x->taps, inputs = c->inputs;
  const float *image = gp_image_of(c, box);
  memset(slab, 0, y->positions * x->positions * c->depth * sizeof(float));
  for (int64_t py = 0; py < y->positions; py++)
    for (int64_t px = 0; px < x->positions; px++, slab += c->depth)
      for (int64_t ty = 0; ty < y->taps; ty++) {
        int64_t row = py * y->stride - y->pad + gp_reach(c, GP_Y, ty);
        for (int64_t tx = 0; row >= 0 && row < y->input && tx < x->taps; tx++) {
          int64_t column = px * x->stride - x->pad + gp_reach(c, GP_X, tx);
          if (column < 0 || column >= x->input) continue;
          const float *from = image + row * x->input + column;
          float *to = slab + ty * x->taps + tx;
          for (int64_t channel = 0; channel < inputs; channel++)
            to[channel * taps] = from[channel * area];
        }
      }
}
