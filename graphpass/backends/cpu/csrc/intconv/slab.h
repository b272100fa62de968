/* A slab is a padded copy of the image under a band of the result, with four channels in each word:
 *
 *     [word of channels][phase of y][phase of x][row][pitch]
 *
 * Within a phase, the positions are one stride apart. So each tap reads consecutive words, from an
 * offset of its own, for all positions of the band at once. Those beyond a row's width are waste.
 */
#pragma once

#include "intconv/intconv.h"
#include "loops/epilogue.h"
#include "simd/convert.h"
#include "simd/shuffle.h"

#define GP_ITEMS_ARE_SIGNED 1
#include "product/integer.h"

enum { GP_Y, GP_X };

typedef struct {
  const gp_intconv_parameters *op;
  gp_epilogue epilogue;
  gp_dot_form form;
  gp_zero_points zeros;
  const uint8_t *image, *weights;
  int64_t items, in[2], out[2];
  int64_t channel_words, words; /* of a pixel, and of a window */
  int64_t phases[2], halo[2];   /* the halo is the positions that a window reaches beyond its own */
  int64_t band, bands, parts;   /* a task takes a band of rows, and a part of the filters */
  int64_t pitch, plane;
  int32_t *offsets, *ones, *filter_terms, *filter_factors;
  bool needs_window_sums;
} gp_intconv_plan;

static void gp_list_offsets(const gp_intconv_plan *c) {
  const gp_intconv_parameters *op = c->op;
  int32_t *offset = c->offsets;
  for (int64_t ty = 0; ty < op->size[GP_Y]; ty++)
    for (int64_t tx = 0; tx < op->size[GP_X]; tx++) {
      const int64_t y = ty * op->dilations[GP_Y], x = tx * op->dilations[GP_X];
      const int64_t phase = y % op->strides[GP_Y] * c->phases[GP_X] + x % op->strides[GP_X];
      const int64_t within = y / op->strides[GP_Y] * c->pitch + x / op->strides[GP_X];
      for (int64_t word = 0; word < c->channel_words; word++)
        *offset++ = (word * c->phases[GP_Y] * c->phases[GP_X] + phase) * c->plane + within;
    }
}

/* Returns the words of one padded row of the image, before it is dealt to the phases. */
static int64_t gp_line_words(const gp_intconv_plan *c) { return c->pitch * c->op->strides[GP_X]; }

static void gp_fill_words(int32_t *to, int64_t count, int32_t word) {
  for (int64_t i = 0; i < count; i++) to[i] = word;
}

/* `mask` has the bytes of the channels that exist. The others repeat the last, and are cleared. */
static void gp_interleave_channels(int32_t *to, const uint8_t *const rows[GP_WORD], int64_t count,
                                   int32_t flip, int32_t mask) {
  for (int64_t next = 0; next < count && count >= GP_LANES; next += GP_LANES) {
    const int64_t i = gp_smaller(next, count - GP_LANES);
    gp_i32 words = {0};
    GP_UNROLLED(n, GP_WORD) words |= gp_read_u8(rows[n] + i) << 8 * n;
    gp_write_words(to + i, (words ^ flip) & mask);
  }
  for (int64_t i = 0; i < count && count < GP_LANES; i++) {
    uint32_t word = 0;
    GP_UNROLLED(n, GP_WORD) word |= (uint32_t)rows[n][i] << 8 * n;
    to[i] = (word ^ flip) & mask;
  }
}

static void gp_fill_line(const gp_intconv_plan *c, int32_t *line, int64_t item, int64_t word,
                         int64_t y) {
  const int64_t channels = gp_smaller(GP_WORD, c->op->channels - word * GP_WORD),
                total = gp_line_words(c);
  const int32_t mask = ~0u >> 8 * (GP_WORD - channels), zero = c->zeros.of_tensor * GP_ONES & mask;
  if (y < 0 || y >= c->in[GP_Y]) return gp_fill_words(line, total, zero);
  const int64_t before = gp_smaller(c->op->pads_before[GP_X], total),
                count = gp_smaller(c->in[GP_X], total - before);
  const uint8_t *rows[GP_WORD];
  GP_UNROLLED(n, GP_WORD) {
    const int64_t channel = item * c->op->channels + word * GP_WORD + gp_smaller(n, channels - 1);
    rows[n] = c->image + (channel * c->in[GP_Y] + y) * c->in[GP_X];
  }
  gp_fill_words(line, before, zero);
  gp_interleave_channels(line + before, rows, count, c->zeros.flip * GP_ONES, mask);
  gp_fill_words(line + before + count, total - before - count, zero);
}

static void gp_fill_slab(const gp_intconv_plan *c, int32_t *slab, int32_t *line, int64_t item,
                         int64_t top, int64_t height) {
  const int64_t *strides = c->op->strides;
  for (int64_t word = 0; word < c->channel_words; word++)
    for (int64_t py = 0; py < c->phases[GP_Y]; py++, slab += c->phases[GP_X] * c->plane)
      for (int64_t row = 0; row < height + c->halo[GP_Y]; row++) {
        const int64_t y = (top + row) * strides[GP_Y] + py - c->op->pads_before[GP_Y];
        int32_t *to = slab + row * c->pitch;
        gp_fill_line(c, strides[GP_X] == 1 ? to : line, item, word, y);
        for (int64_t px = 0; px < c->phases[GP_X] && strides[GP_X] > 1; px++)
          gp_copy_floats((float *)to + px * c->plane, (float *)line + px, strides[GP_X], c->pitch);
      }
}
