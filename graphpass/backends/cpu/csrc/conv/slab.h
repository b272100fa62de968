/* A slab is the part of an image that a box of results needs, copied out and padded:
 *
 *     [phase of y][phase of x][word of channels][row][pitch]
 *
 * A word is a float, or four bytes. Within a phase, the positions are one stride apart. So each tap
 * reads consecutive words from an offset of its own, and the convolution is a product. */
#pragma once

#include "conv/plan.h"
#include "simd/shuffle.h"

/* The file that includes this says how pixels become words. `from` has `count` of them, a stride
 * apart, for the first channel of this word. */
GP_INLINE void gp_copy_pixels(const gp_conv_plan *, float *to, const char *from, int64_t word,
                              int64_t stride, int64_t count);

/* Two vectors more cover what gp_pad writes, and a microkernel reads, beyond the last plane. */
static int64_t gp_slab_size(const gp_conv_plan *c) {
  if (c->is_tiny) return GP_TINY_POSITIONS * c->depth;
  return c->inputs * c->axes[GP_Y].planes * c->axes[GP_X].planes * c->plane + 2 * GP_LANES;
}

/* Returns how far from the start of the window a tap reads. A transposed one runs backwards. */
static int32_t gp_reach(const gp_conv_plan *c, int a, int64_t tap) {
  return (c->conv->is_transposed ? c->axes[a].taps - 1 - tap : tap) * c->axes[a].dilation;
}

/* Lists where each tap reads each of `count` groups of planes, which have `planes` each. In the
 * list, the taps and the groups are these steps apart. */
static void gp_list_offsets(const gp_conv_plan *c, int32_t *offsets, int64_t count, int64_t planes,
                            int64_t tap_step, int64_t step) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  const int32_t sy = y->stride, sx = x->stride, apart = planes * c->plane;
  for (int64_t ty = 0; ty < y->taps; ty++)
    for (int64_t tx = 0; tx < x->taps; tx++, offsets += tap_step) {
      const int32_t dy = gp_reach(c, GP_Y, ty), dx = gp_reach(c, GP_X, tx);
      const int32_t first =
          (dy % sy * x->planes + dx % sx) * count * apart + dy / sy * c->pitch + dx / sx;
      for (int64_t n = 0; n < count; n++) offsets[n * step] = first + n * apart;
    }
}

/* Finds the first and the end of the `count` indices i for which origin + i * stride is in the
 * image. */
static void gp_inside(const gp_conv_axis *axis, int64_t origin, int64_t count, int64_t range[2]) {
  range[0] = origin < 0 ? gp_smaller(gp_divide_up(-origin, axis->stride), count) : 0;
  range[1] = gp_smaller(gp_divide_up(gp_larger(axis->input - origin, 0), axis->stride), count);
}

/* May write up to a vector more, so the slab is filled from its start to its end. */
GP_INLINE void gp_pad(float *from, const float *end, gp_i32 padding) {
  for (; from < end; from += GP_LANES) gp_write(from, (gp_f32)padding);
}

/* `image` is that of the box's item and group, and has pixels of `bytes`. Lanes beyond the box are
 * computed too. They get the padding, as leftovers might be slow subnormals. */
GP_INLINE void gp_fill_slab(const gp_conv_plan *c, const gp_conv_box *box, float *slab,
                            const void *image, int bytes, gp_i32 padding) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  const int64_t area = y->input * x->input, planes = y->planes * x->planes;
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
    const int64_t corner = (top + rows[0] * y->stride) * x->input + left + columns[0] * x->stride;
    const int64_t down = y->stride * x->input * bytes, stride = x->stride, pitch = c->pitch;
    /* A word is one float or four channels of bytes, so either way they take the same space. */
    for (int64_t word = 0; length > 0 && word < c->inputs; word++) {
      float *to = slab + (plane * c->inputs + word) * c->plane + rows[0] * pitch + columns[0];
      const char *from = (const char *)image + word * area * sizeof(float) + corner * bytes;
      for (int64_t row = 0; row < height; row++, to += pitch, from += down) {
        gp_pad(filled, to, padding);
        gp_copy_pixels(c, to, from, word, stride, length);
        filled = to + length;
      }
    }
  }
  gp_pad(filled, slab + planes * c->inputs * c->plane + GP_LANES, padding);
}

/* Turns the results in the block, where each phase has a filter, into channels. */
static void gp_weave(const gp_conv_plan *c, const gp_conv_box *box, const float *block,
                     int64_t filters, float *woven, int64_t strides[3]) {
  int64_t py = c->axes[GP_Y].phases, px = c->axes[GP_X].phases;
  strides[1] = box->size[GP_X] * px;
  strides[2] = box->size[GP_Y] * py * strides[1];
  for (int64_t f = 0; f < filters; f += py * px)
    for (int64_t y = 0; y < box->size[GP_Y]; y++)
      for (int64_t phase = 0; phase < py; phase++, woven += strides[1])
        gp_interleave(woven, block + (f + phase * px) * c->span + y * c->pitch, c->span, px,
                      box->size[GP_X]);
}

/* Runs the epilogue on a block, whose rows are as far apart as those of the slab. */
static void gp_finish_box(const gp_conv_plan *c, const gp_conv_box *box, int64_t filter,
                          int64_t filters, float *block, float *spare) {
  int64_t phases = c->axes[GP_Y].phases * c->axes[GP_X].phases;
  int64_t strides[3] = {1, c->pitch, c->span}, start[GP_MAX_RANK];
  if (phases > 1) gp_weave(c, box, block, filters, spare, strides);
  gp_view view = {.data = (char *)(phases > 1 ? spare : block), .item_bytes = sizeof(float)};
  for (int a = GP_X; a >= 2 - c->conv->spatial_axes; a--) {
    const gp_conv_axis *axis = &c->axes[a];
    int n = view.shape.rank;
    view.shape.rank++;
    int64_t first = box->start[a] * axis->phases - axis->crop;
    int64_t end = gp_smaller(first + box->size[a] * axis->phases, axis->output);
    start[n] = gp_larger(first, 0);
    view.strides[n] = strides[n] * sizeof(float);
    gp_slice_view(&view, n, start[n] - first, gp_larger(end - start[n], 0));
  }
  int n = view.shape.rank;
  view.shape.rank += 2;
  start[n] = (box->group * c->filters + filter) / phases;
  view.shape.dims[n] = filters / phases;
  view.strides[n] = strides[2] * sizeof(float);
  start[n + 1] = box->item;
  view.shape.dims[n + 1] = 1;
  if (gp_size(&view.shape)) gp_finish_block(&c->epilogue, &view, start, 0, gp_size(&view.shape));
}
