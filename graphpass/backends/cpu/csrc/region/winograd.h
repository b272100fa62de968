/* Winograd's F(4x4, 3x3) computes a tile of 4x4 pixels with 36 products for each pair of channels,
 * and not 144. Along each axis it evaluates the taps and the six inputs as polynomials at
 * 0, a, -a, b, -b and infinity, multiplies, and interpolates four outputs.
 *
 *     for each block of tiles
 *       transform the source                          [36][tile][channel]
 *       for each block of filters
 *         for each slice of the channels
 *           transform the weights, unless kept        [36][panel][channel][filter]
 *           multiply, 36 times                        [36][tile][filter]
 *         interpolate
 *       compute each tile again directly whose pixels differ too much in size
 *
 * The model stores the taps. Their transforms are four times as large, and reading those from
 * memory would take longer than making them. Quantized taps are widened first, as rounding both
 * transforms would cost more than quantized products save. */
#pragma once

#include "region/direct.h"
#include "simd/shuffle.h"

/* These points are exact in binary, and round far less than 1 and 2. */
#define GP_A 0.625f
#define GP_B 1.5f
#define GP_A2 (GP_A * GP_A)
#define GP_B2 (GP_B * GP_B)

enum {
  GP_TILE = 4,
  GP_PATCH = 6,
  GP_POINTS = GP_PATCH * GP_PATCH,
  GP_WINOGRAD_FILTERS = GP_LANES == 16 ? 48 : 32,
  GP_WINOGRAD_DEPTH = 64,
  GP_KEPT_TRANSFORMS = 150000, /* floats of transformed weights that a task makes only once */
  GP_TILES_IF_KEPT = 24,
  GP_TILES_IF_NOT_KEPT = 48,
  /* Every input of a tile enters the rounding of all its pixels. So a pixel may be only this many
   * times smaller than the largest. */
  GP_MAX_CONTRAST = 128,
};

typedef struct {
  int64_t row, x;
  int height, width; /* of the part that is inside the image */
} gp_tile;

/* Each stride is from one of the 36 planes to the next. */
typedef struct {
  int64_t tiles, channels, slice;
  bool keeps_weights;
  int64_t source_pitch, source_stride, weights_stride, products_stride;
} gp_winograd_plan;

static gp_winograd_plan gp_plan_winograd(const gp_step *step) {
  gp_winograd_plan w = {.channels = gp_source(step)->channels};
  const int64_t filters = gp_round_up(step->image.channels, GP_PANEL);
  w.keeps_weights = GP_POINTS * w.channels * filters <= GP_KEPT_TRANSFORMS;
  w.tiles = gp_round_up(w.keeps_weights ? GP_TILES_IF_KEPT : GP_TILES_IF_NOT_KEPT, GP_GEMM_ROWS);
  w.tiles += w.tiles / 2 / GP_GEMM_ROWS * GP_GEMM_ROWS; /* a few more do not make another block */
  w.slice = w.keeps_weights ? w.channels : gp_part_size(w.channels, GP_WINOGRAD_DEPTH, GP_UNROLL);
  w.source_pitch = gp_pitch_for(w.channels);
  w.source_stride = gp_odd_lines(w.tiles * w.source_pitch);
  w.weights_stride = gp_odd_lines(w.slice * (w.keeps_weights ? filters : GP_WINOGRAD_FILTERS));
  w.products_stride = gp_odd_lines(w.tiles * GP_WINOGRAD_FILTERS);
  return w;
}

GP_INLINE gp_f32 gp_add_times(gp_f32 sum, float factor, gp_f32 x) {
  return gp_fma(gp_splat(factor), x, sum);
}

/* Leaves the values at `point` and at its negative. */
GP_INLINE void gp_both_signs(gp_f32 *to, gp_f32 even, float point, gp_f32 odd) {
  to[0] = gp_add_times(even, point, odd);
  to[1] = gp_add_times(even, -point, odd);
}

GP_INLINE void gp_evaluate_taps(gp_f32 to[GP_PATCH], const gp_f32 g[3]) {
  to[0] = g[0];
  gp_both_signs(to + 1, gp_add_times(g[0], GP_A2, g[2]), GP_A, g[1]);
  gp_both_signs(to + 3, gp_add_times(g[0], GP_B2, g[2]), GP_B, g[1]);
  to[5] = g[2];
}

/* The coefficients for each point are those of the polynomial whose roots are the other points. */
GP_INLINE void gp_evaluate_inputs(gp_f32 to[GP_PATCH], const gp_f32 d[GP_PATCH]) {
  to[0] = gp_add_times(gp_add_times(d[4], -(GP_A2 + GP_B2), d[2]), GP_A2 * GP_B2, d[0]);
  gp_both_signs(to + 1, gp_add_times(d[4], -GP_B2, d[2]), GP_A, gp_add_times(d[3], -GP_B2, d[1]));
  gp_both_signs(to + 3, gp_add_times(d[4], -GP_A2, d[2]), GP_B, gp_add_times(d[3], -GP_A2, d[1]));
  to[5] = gp_add_times(gp_add_times(d[5], -(GP_A2 + GP_B2), d[3]), GP_A2 * GP_B2, d[1]);
}

/* Output i is the sum of the products times their points to the power of i. Each is also divided by
 * the value of its polynomial, which costs least here. */
GP_INLINE void gp_interpolate(gp_f32 y[GP_TILE], const gp_f32 m[GP_PATCH]) {
  const double a = 1 / (2.0 * GP_A2 * (GP_A2 - GP_B2)), b = 1 / (2.0 * GP_B2 * (GP_B2 - GP_A2));
  const gp_f32 even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = gp_add_times(gp_add_times(m[0] * (1 / (GP_A2 * GP_B2)), a, even_a), b, even_b);
  y[1] = gp_add_times(odd_a * (float)(a * GP_A), b * GP_B, odd_b);
  y[2] = gp_add_times(even_a * (float)(a * GP_A2), b * GP_B2, even_b);
  y[3] = gp_add_times(gp_add_times(m[5], a * GP_A2 * GP_A, odd_a), b * GP_B2 * GP_B, odd_b);
}

/* Transforms `count` floats of each of the nine taps, which are `tap` floats apart. */
GP_OUT_OF_LINE void gp_transform_taps(float *to, int64_t stride, const float *from, int64_t tap,
                                      int64_t count) {
  for (int64_t i = 0; i < count; i += GP_LANES) {
    gp_f32 columns[3][GP_PATCH], g[3], line[GP_PATCH];
    GP_UNROLLED(x, 3) {
      GP_UNROLLED(y, 3) g[y] = gp_read(from + (3 * y + x) * tap + i);
      gp_evaluate_taps(columns[x], g);
    }
    float *plane = to + i;
    GP_UNROLLED(y, GP_PATCH) {
      GP_UNROLLED(x, 3) g[x] = columns[x][y];
      gp_evaluate_taps(line, g);
      GP_UNROLLED(x, GP_PATCH) {
        gp_write(plane, line[x]);
        plane += stride;
        GP_OPAQUE(plane);
      }
    }
  }
}

/* Returns the floats from one tap of a panel to the next, as the model stores them. */
static int64_t gp_tap_floats(const gp_step *step) { return gp_lines(step) / 9 * GP_PANEL; }

static void gp_transform_rounded_taps(float *to, int64_t stride, const gp_step *step,
                                      const float *panel, gp_range channels) {
  enum { GP_WIDENED_CHANNELS = 8, GP_WIDENED = GP_WIDENED_CHANNELS * GP_PANEL };
  _Alignas(GP_LINE_BYTES) float taps[9 * GP_WIDENED];
  const int64_t tap = gp_tap_floats(step);
  for (int64_t c = channels.first; c < channels.end; c += GP_WIDENED_CHANNELS, to += GP_WIDENED) {
    const int64_t count = gp_smaller(GP_WIDENED_CHANNELS, channels.end - c);
    for (int t = 0; t < 9; t++)
      step->packing.product->widen_panel(taps + t * GP_WIDENED, panel + t * tap, c, count,
                                         &step->packing);
    gp_transform_taps(to, stride, taps, GP_WIDENED, count * GP_PANEL);
  }
}

/* `to` gets the panels of these filters, for these channels. */
static void gp_transform_weights(const gp_step *step, const gp_winograd_plan *w, gp_range filters,
                                 gp_range channels, float *to) {
  const int64_t tap = gp_tap_floats(step), count = gp_length(channels) * GP_PANEL;
  const float *panel = gp_weights(step) + filters.first * gp_lines(step);
  for (int64_t f = filters.first; f < filters.end; f += GP_PANEL, panel += 9 * tap, to += count) {
    if (gp_rounds(step)) gp_transform_rounded_taps(to, w->weights_stride, step, panel, channels);
    else gp_transform_taps(to, w->weights_stride, panel + channels.first * GP_PANEL, tap, count);
  }
}

GP_OUT_OF_LINE void gp_transform_patch(const gp_piece *piece, const gp_winograd_plan *w,
                                       const gp_tile *tile, const float *zeros, float *to) {
  const gp_step *step = piece->step;
  const int64_t height = piece->source.size[GP_Y], width = piece->source.size[GP_X];
  const int64_t item = tile->row / piece->result.size[GP_Y], stride = w->source_stride;
  const int64_t top = gp_origin(step, GP_Y, tile->row % piece->result.size[GP_Y]);
  const int64_t left = gp_origin(step, GP_X, tile->x);
  const float *patch[GP_PATCH][GP_PATCH];
  for (int y = 0; y < GP_PATCH; y++) {
    const float *row = gp_pixel(&piece->source, item * height + top + y, left);
    const bool has_row = top + y >= 0 && top + y < height;
    GP_UNROLLED(x, GP_PATCH)
      patch[y][x] = has_row && (uint64_t)(left + x) < width ? row + x * piece->source.pitch : zeros;
  }
  for (int64_t c = 0; c < w->channels; c += GP_LANES) {
    gp_f32 columns[GP_PATCH][GP_PATCH], d[GP_PATCH], line[GP_PATCH];
    GP_UNROLLED(x, GP_PATCH) {
      GP_UNROLLED(y, GP_PATCH) d[y] = gp_read(patch[y][x] + c);
      gp_evaluate_inputs(columns[x], d);
    }
    float *plane = to + c;
    GP_UNROLLED(y, GP_PATCH) {
      GP_UNROLLED(x, GP_PATCH) d[x] = columns[x][y];
      gp_evaluate_inputs(line, d);
      GP_UNROLLED(x, GP_PATCH) {
        gp_write(plane, line[x]);
        plane += stride;
        GP_OPAQUE(plane);
      }
    }
  }
}

/* Writes these filters of a tile, and adds their magnitudes to those of its pixels. */
GP_OUT_OF_LINE void gp_finish_tile(const gp_piece *piece, const gp_winograd_plan *w,
                                   const gp_tile *tile, gp_range filters, const float *products,
                                   float *magnitudes) {
  const int64_t stride = w->products_stride, pitch = piece->result.pitch;
  const int64_t down = piece->result.size[GP_X] * pitch;
  const float low = piece->step->stage->bounds[0], high = piece->step->stage->bounds[1];
  const int height = tile->height, width = tile->width;
  float *corner = gp_pixel(&piece->result, tile->row, tile->x);
  for (int64_t f = filters.first; f < filters.end; f += GP_LANES, products += GP_LANES) {
    gp_f32 rows[GP_PATCH][GP_TILE], m[GP_PATCH], column[GP_TILE];
    const float *plane = products;
    GP_UNROLLED(y, GP_PATCH) {
      GP_UNROLLED(x, GP_PATCH) {
        m[x] = gp_read(plane);
        plane += stride;
        GP_OPAQUE(plane);
      }
      gp_interpolate(rows[y], m);
    }
    const gp_f32 bias = gp_read(piece->kept + f);
    GP_UNROLLED(x, GP_TILE) {
      GP_UNROLLED(y, GP_PATCH) m[y] = rows[y][x];
      gp_interpolate(column, m);
      GP_UNROLLED(y, GP_TILE) {
        const gp_f32 sum = column[y] + bias;
        float *magnitude = magnitudes + (y * GP_TILE + x) * GP_LANES;
        gp_write(magnitude, gp_read(magnitude) + gp_abs_f32(sum));
        if (y < height && x < width)
          gp_write(corner + y * down + x * pitch + f, gp_clamp(sum, low, high));
      }
    }
  }
}

/* Returns false for a NaN too, which the transforms spread and make of an Inf. */
static bool gp_is_even(const gp_tile *tile, const float *magnitudes) {
  gp_f32 least = gp_splat(INFINITY), most = gp_splat(0), all = gp_splat(0);
  GP_UNROLLED(block, GP_TILE * GP_TILE / GP_LANES) {
    gp_f32 lanes[GP_LANES], sums = gp_splat(0);
    GP_UNROLLED(i, GP_LANES) lanes[i] = gp_read(magnitudes + (block * GP_LANES + i) * GP_LANES);
    gp_transpose_vectors(lanes);
    GP_UNROLLED(i, GP_LANES) sums += lanes[i];
    const gp_i32 pixel = GP_LANE_NUMBERS + block * GP_LANES;
    const gp_bool is_inside = (pixel >> 2 < tile->height) & ((pixel & 3) < tile->width);
    least = gp_select_f32(is_inside & (sums < least), sums, least);
    most = gp_larger_of(most, sums);
    all += sums;
  }
  return !gp_any(~(all < INFINITY) | (least * (float)GP_MAX_CONTRAST < gp_max_of_lanes(most)));
}

static void gp_redo_uneven(const gp_piece *piece, const gp_tile *tiles, const bool *is_even,
                           int64_t count) {
  for (int64_t first = 0, end; first < count; first = end) {
    end = first + 1;
    if (is_even[first]) continue;
    gp_trace("region/uneven");
    while (end < count && !is_even[end] && tiles[end].row == tiles[first].row) end++;
    for (int y = 0; y < tiles[first].height; y++) {
      const int64_t start = (tiles[first].row + y) * piece->result.size[GP_X];
      const gp_tile *last = &tiles[end - 1];
      gp_convolve_pixels(piece, (gp_range){start + tiles[first].x, start + last->x + last->width});
    }
  }
}

/* `kept` holds the bias, a pixel of zeros, and perhaps the transformed weights. */
static float *gp_kept_zeros(const gp_piece *piece) {
  return piece->kept + gp_bias_floats(piece->step);
}

static float *gp_kept_weights(const gp_piece *piece, const gp_winograd_plan *w) {
  return gp_kept_zeros(piece) + gp_round_up(w->channels, GP_PANEL);
}

/* Returns the taps that are transformed after those of these filters and channels. */
static gp_footprint gp_next_taps(const gp_piece *piece, const gp_winograd_plan *w, gp_range filters,
                                 gp_range channels) {
  const bool is_last_slice = channels.end == w->channels;
  const int64_t filter = is_last_slice ? filters.end : filters.first;
  const int64_t channel = is_last_slice ? 0 : channels.end, tap = gp_tap_floats(piece->step);
  const int64_t count = gp_smaller(GP_WINOGRAD_FILTERS, piece->channels.end - filter);
  return (gp_footprint){
      .start =
          gp_weights(piece->step) + filter * gp_lines(piece->step) + channel * tap / w->channels,
      .length = gp_smaller(w->slice, w->channels - channel) * tap / w->channels,
      .rows = 9 * gp_divide_up(count, GP_PANEL),
      .row_stride = tap,
      .planes = 1,
  };
}

static void gp_multiply_planes(const gp_piece *piece, const gp_winograd_plan *w, int64_t tiles,
                               gp_range filters, const float *source, float *weights,
                               float *products) {
  for (int64_t first = 0; first < w->channels; first += w->slice) {
    const gp_range channels = {first, gp_smaller(first + w->slice, w->channels)};
    if (w->keeps_weights)
      weights = gp_kept_weights(piece, w) + (filters.first - piece->channels.first) * w->channels;
    else gp_transform_weights(piece->step, w, filters, channels, weights);
    gp_gemm_args p = {
        .product = &GP_EXTERN(gp_float32),
        .left = source + first,
        .left_stride = w->source_pitch,
        .right = weights,
        .panel_stride = gp_length(channels) * GP_PANEL,
        .depth = gp_length(channels),
        .result = products,
        .result_stride = GP_WINOGRAD_FILTERS,
        .accumulates = first > 0,
    };
    gp_prefetcher prefetcher;
    if (!w->keeps_weights) {
      const gp_footprint taps = gp_next_taps(piece, w, filters, channels);
      p.prefetcher = gp_prefetch_during(&prefetcher, taps, GP_POINTS * tiles * gp_length(filters));
    }
    for (int plane = 0; plane < GP_POINTS; plane++) {
      gp_gemm(&p, tiles, gp_length(filters), p.right + w->weights_stride);
      p.left += w->source_stride;
      p.right += w->weights_stride;
      p.result += w->products_stride;
    }
  }
}

static void gp_convolve_tiles(const gp_piece *piece, const gp_winograd_plan *w,
                              const gp_tile *tiles, int64_t count) {
  const int64_t per_tile = GP_TILE * GP_TILE * GP_LANES;
  float *source = piece->scratch, *products = source + GP_POINTS * w->source_stride;
  float *magnitudes = products + GP_POINTS * w->products_stride;
  float *weights = magnitudes + w->tiles * per_tile;
  for (int64_t t = 0; t < count; t++)
    gp_transform_patch(piece, w, &tiles[t], gp_kept_zeros(piece), source + t * w->source_pitch);
  memset(magnitudes, 0, count * per_tile * sizeof(float));
  for (int64_t f = piece->channels.first; f < piece->channels.end; f += GP_WINOGRAD_FILTERS) {
    const gp_range filters = {f, gp_smaller(f + GP_WINOGRAD_FILTERS, piece->channels.end)};
    gp_multiply_planes(piece, w, count, filters, source, weights, products);
    for (int64_t t = 0; t < count; t++)
      gp_finish_tile(piece, w, &tiles[t], filters, products + t * GP_WINOGRAD_FILTERS,
                     magnitudes + t * per_tile);
  }
  bool is_even[count];
  for (int64_t t = 0; t < count; t++) is_even[t] = gp_is_even(&tiles[t], magnitudes + t * per_tile);
  gp_redo_uneven(piece, tiles, is_even, count);
}

static int gp_tile_height(const gp_image *image, int64_t row) {
  return gp_smaller(GP_TILE, image->size[GP_Y] - row % image->size[GP_Y]);
}

static void gp_compute_winograd(const gp_piece *piece) {
  gp_trace("region/winograd");
  const gp_winograd_plan w = gp_plan_winograd(piece->step);
  const gp_image *result = &piece->result;
  const int64_t width = result->size[GP_X];
  int64_t total = 0, count = 0;
  for (int64_t row = piece->rows.first; row < piece->rows.end; row += gp_tile_height(result, row))
    total += gp_divide_up(width, GP_TILE);
  const int64_t block = gp_part_size(total, w.tiles, GP_GEMM_ROWS);
  gp_tile tiles[block];
  for (int64_t row = piece->rows.first, height; row < piece->rows.end; row += height) {
    height = gp_tile_height(result, row);
    for (int64_t x = 0; x < width; x += GP_TILE) {
      tiles[count] =
          (gp_tile){.row = row, .x = x, .height = height, .width = gp_smaller(GP_TILE, width - x)};
      count++;
      if (count < block) continue;
      gp_convolve_tiles(piece, &w, tiles, count);
      count = 0;
    }
  }
  if (count) gp_convolve_tiles(piece, &w, tiles, count);
}

static void gp_prepare_winograd(const gp_piece *piece) {
  const gp_winograd_plan w = gp_plan_winograd(piece->step);
  gp_keep_bias(piece);
  memset(gp_kept_zeros(piece), 0, gp_round_up(w.channels, GP_PANEL) * sizeof(float));
  if (w.keeps_weights)
    gp_transform_weights(piece->step, &w, piece->channels, (gp_range){0, w.channels},
                         gp_kept_weights(piece, &w));
}

/* Returns the cost of a direct product, over that of floats. A quantized one ends each block. */
static double gp_product_cost(const gp_step *step) {
  enum { GP_BLOCK_COST = 4 };
  return gp_rounds(step) ? (step->packing.words + GP_BLOCK_COST) / (double)step->packing.items : 1;
}

/* Each cost is that of one transform of a vector, in multiply-adds. */
static bool gp_winograd_pays(const gp_step *step) {
  if (gp_rounds(step) && !step->packing.product->widen_panel) return false;
  enum { GP_PATCH_COST = 300, GP_TILE_COST = 200, GP_WEIGHTS_COST = GP_LANES == 16 ? 600 : 120 };
  enum { GP_WIDENING_COST = 40 };
  const gp_image *image = &step->image;
  const double channels = gp_source(step)->channels,
               filters = gp_round_up(image->channels, GP_LANES);
  const double tiles = image->items * gp_divide_up(image->size[GP_Y], GP_TILE) *
                       gp_divide_up(image->size[GP_X], GP_TILE);
  const double per_tile = (GP_POINTS * channels + GP_TILE_COST) * filters +
                          GP_PATCH_COST * gp_round_up(channels, GP_LANES);
  const double widening = gp_rounds(step) ? GP_WIDENING_COST : 0;
  return tiles * per_tile + (GP_WEIGHTS_COST + widening) * channels * filters <
         9 * gp_pixel_count(image) * channels * filters * gp_product_cost(step);
}

/* Makes a dense step that has been measured one of Winograd's. */
static void gp_measure_winograd(gp_step *step) {
  const gp_winograd_plan w = gp_plan_winograd(step);
  const int64_t weights = GP_POINTS * w.weights_stride;
  const int64_t scratch = GP_POINTS * (w.source_stride + w.products_stride) +
                          w.tiles * GP_TILE * GP_TILE * GP_LANES + (w.keeps_weights ? 0 : weights);
  step->prepare = gp_prepare_winograd;
  step->compute = gp_compute_winograd;
  step->row_unit = GP_TILE;
  step->cost /= 3;
  step->weights *= 4;
  step->least_pixels =
      (w.keeps_weights ? GP_TILES_IF_KEPT : GP_TILES_IF_NOT_KEPT) * GP_TILE * GP_TILE;
  step->kept_floats += gp_round_up(w.channels, GP_PANEL) + (w.keeps_weights ? weights : 0);
  step->scratch_floats = gp_larger(step->scratch_floats, scratch);
}
