/* Winograd's F(2, 3) computes a convolution's outputs in pairs that share products.
 *
 * For the inputs d0..d3 under three taps g0..g2, the two outputs take four products, not six:
 *
 *     m0 = (d0 - d2) g0                      m3 = (d1 - d3) g2
 *     m1 = (d1 + d2) (g0 + g1 + g2) / 2      y0 = m1 + m2 + m0
 *     m2 = (d2 - d1) (g0 - g1 + g2) / 2      y1 = m1 - m2 - m3
 *
 * A longer window is cut into groups that start at every other tap. All but the last have g2 = 0,
 * and so no m3. Unlike larger transforms, this one lets no input outside an output's window into
 * its rounding. In the slab, taps are a run apart, so runs of positions alternate between y0 and
 * y1. */
#pragma once

#include "conv/slab.h"

enum { GP_WINOGRAD_PRODUCTS = 4 };

static int64_t gp_groups_of_taps(const gp_conv_plan *c) {
  return c->axes[c->winograd.axis].taps / 2;
}

static int64_t gp_taps_across(const gp_conv_plan *c) {
  return c->axes[GP_Y + GP_X - c->winograd.axis].taps;
}

/* Returns how many terms the products before m have, for each channel. */
static int64_t gp_terms_before(const gp_conv_plan *c, int m) {
  int64_t groups = gp_groups_of_taps(c);
  return gp_taps_across(c) * (m < GP_WINOGRAD_PRODUCTS ? m * groups : 3 * groups + 1);
}

/* Transforms the weights of some channels in one panel, into those of the four products in a row.
 * The model stores the taps themselves, which its bodies need. */
static void gp_winograd_transform_weights(const gp_conv_plan *c, const float *from,
                                          int64_t channels, float *to) {
  const int64_t groups = gp_groups_of_taps(c), tap = gp_taps_across(c) * GP_PANEL,
                product = channels * groups * tap;
  for (float *last = to + 3 * product; channels > 0; channels--, from += tap, last += tap)
    for (int64_t group = 0; group < groups; group++, from += 2 * tap, to += tap)
      for (int64_t i = 0; i < tap; i += GP_LANES) {
        gp_f32 g0 = gp_read(from + i), g1 = gp_read(from + tap + i), g2 = gp_splat(0);
        if (group == groups - 1) {
          g2 = gp_read(from + 2 * tap + i);
          gp_write(last + i, g2);
        }
        gp_write(to + i, g0);
        gp_write(to + product + i, (g0 + g2 + g1) * 0.5f);
        gp_write(to + 2 * product + i, (g0 + g2 - g1) * 0.5f);
      }
}

static void gp_winograd_list_offsets(const gp_conv_plan *c, int32_t *offsets) {
  const int64_t groups = gp_groups_of_taps(c), across = gp_taps_across(c);
  for (int m = 0; m < GP_WINOGRAD_PRODUCTS; m++)
    for (int64_t channel = 0; channel < c->inputs; channel++)
      for (int64_t group = m == 3 ? groups - 1 : 0; group < groups; group++)
        for (int64_t tap = 0; tap < across; tap++, offsets++)
          *offsets = (m * c->inputs + channel) * c->winograd.plane + group * c->winograd.run +
                     tap * c->axes[GP_X].dilation;
}

/* Runs that divide a vector are sorted by shuffles. Others get a vector each, or several. */
#define GP_BY_RUN(function, run, ...)                            \
  ((run) == 1                   ? function(1, true, __VA_ARGS__) \
   : (run) == 2                 ? function(2, true, __VA_ARGS__) \
   : (run) == 4 && 4 < GP_LANES ? function(4, true, __VA_ARGS__) \
                                : function(run, false, __VA_ARGS__))

GP_INLINE void gp_write_differences(float *to, int64_t stride, const gp_f32 d[4]) {
  gp_write(to, d[0] - d[2]);
  gp_write(to + stride, d[1] + d[2]);
  gp_write(to + 2 * stride, d[2] - d[1]);
  gp_write(to + 3 * stride, d[1] - d[3]);
}

GP_INLINE void gp_transform_channel(int64_t run, bool shuffles, const float *from, int64_t count,
                                    float *to, int64_t stride) {
  gp_f32 d[4];
  if (shuffles) {
    const gp_i32 firsts = GP_LANE_NUMBERS + (GP_LANE_NUMBERS & -(int)run);
    for (int64_t n = 0; n < count; n += GP_LANES) {
      GP_UNROLLED(i, 4) {
        const float *pair = from + 2 * (n + i / 2 * run);
        d[i] = gp_pick(gp_read(pair), gp_read(pair + GP_LANES), firsts + (int)(i % 2 * run));
      }
      gp_write_differences(to + n, stride, d);
    }
    return;
  }
  for (int64_t n = 0, last = gp_larger(run - GP_LANES, 0); n < count; n += run)
    for (int64_t next = 0; next < run; next += GP_LANES) {
      int64_t r = gp_smaller(next, last);
      GP_UNROLLED(i, 4) d[i] = gp_read(from + 2 * n + i * run + r);
      gp_write_differences(to + n + r, stride, d);
    }
}

/* Returns how many pairs cover a box, in whole runs. */
static int64_t gp_pair_count(const gp_conv_plan *c, const gp_conv_box *box) {
  return gp_divide_up(gp_positions_in(c, box), 2 * c->winograd.run) * c->winograd.run;
}

/* Leaves a plane for each product and channel. */
static void gp_winograd_transform_input(const gp_conv_plan *c, const gp_conv_box *box,
                                        const float *slab, float *planes) {
  const int64_t count = gp_pair_count(c, box) + (gp_groups_of_taps(c) - 1) * c->winograd.run;
  const int64_t stride = c->inputs * c->winograd.plane;
  for (int64_t channel = 0; channel < c->inputs;
       channel++, slab += c->plane, planes += c->winograd.plane) {
    GP_BY_RUN(gp_transform_channel, c->winograd.run, slab, count, planes, stride);
    GP_UNROLLED(m, GP_WINOGRAD_PRODUCTS) gp_write(planes + m * stride + count, gp_splat(0));
  }
}

/* Returns zeros if both outputs are finite, and otherwise a NaN. */
GP_INLINE gp_f32 gp_read_outputs(gp_f32 y[2], const float *m, int64_t stride, float bias) {
  gp_f32 m1 = gp_read(m + stride) + bias, m2 = gp_read(m + 2 * stride);
  y[0] = m1 + m2 + gp_read(m);
  y[1] = m1 - m2 - gp_read(m + 3 * stride);
  return (y[0] + y[1]) * 0;
}

GP_INLINE bool gp_transform_filter(int64_t run, bool shuffles, const float *m, int64_t stride,
                                   int64_t count, float bias, float *to) {
  gp_f32 y[2];
  gp_bool is_special = {0};
  if (shuffles) {
    const gp_i32 within = GP_LANE_NUMBERS & (int)(run - 1), runs = GP_LANE_NUMBERS / (int)run;
    const gp_i32 low = (runs >> 1) * (int)run + within + (runs & 1) * GP_LANES;
    for (int64_t n = 0; n < count; n += GP_LANES) {
      is_special |= gp_read_outputs(y, m + n, stride, bias) != 0;
      GP_UNROLLED(i, 2)
        gp_write(to + 2 * n + i * GP_LANES, gp_pick(y[0], y[1], low + i * GP_LANES / 2));
    }
    return !gp_any(is_special);
  }
  for (int64_t n = 0, last = gp_larger(run - GP_LANES, 0); n < count; n += run)
    for (int64_t next = 0; next < run; next += GP_LANES) {
      int64_t r = gp_smaller(next, last);
      is_special |= gp_read_outputs(y, m + n + r, stride, bias) != 0;
      GP_UNROLLED(i, 2) gp_write(to + 2 * n + i * run + r, y[i]);
    }
  return !gp_any(is_special);
}

/* Adds up the products, [product][filter][pair], into the block. Returns whether all is finite:
 * the differences turn an Inf into a NaN, so anything else has to be computed directly. */
static bool gp_winograd_transform_output(const gp_conv_plan *c, int64_t count, int64_t filters,
                                         float *products, const float *bias, float *block) {
  const int64_t stride = c->block_filters * c->winograd.span;
  for (int64_t f = 0; f < filters; f++, products += c->winograd.span, block += c->span) {
    GP_UNROLLED(m, GP_WINOGRAD_PRODUCTS)
      gp_write(products + m * stride + gp_round_up(count, GP_LANES), gp_splat(0));
    if (!GP_BY_RUN(gp_transform_filter, c->winograd.run, products, stride, count, bias[f], block))
      return false;
  }
  return true;
}
