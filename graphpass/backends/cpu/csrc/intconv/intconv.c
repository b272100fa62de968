/* This is the direct convolution of conv/conv.c, with four channels in each word of the slab. With
 * zero points zx and zw, the sum over a window of (x - zx) * (w - zw) is
 *
 *     dot(x, w) - zx * (sum(w) - depth * zw) - zw * sum(x). */
#include "intconv/intconv.h"

#include "conv/slab.h"
#include "loops/workspace.h"

#define GP_ITEMS_ARE_SIGNED 1
#include "product/integer.h"

typedef struct {
  gp_conv_plan plan;
  gp_dot_form form;
  gp_zero_points zeros;
  const uint8_t *image, *weights;
  int32_t *offsets, *ones, *filter_terms, *filter_factors;
  bool needs_window_sums;
} gp_intconv_plan;

typedef struct {
  float *slab, *block, *shorts;
  int32_t *window_sums;
} gp_intconv_buffers;

/* Reads a vector of pixels that are up to 4 apart, and the bytes in the gap after each. */
GP_INLINE gp_i32 gp_read_pixels(const uint8_t *from, int stride) {
  if (stride == 1) return gp_read_u8(from);
  if (stride == 2) return gp_read_u16((const uint16_t *)from) & 0xff;
  if (stride == 4) return gp_read_words(from) & 0xff;
  /* Four pixels are in three words. */
  const gp_i32 bytes = 3 * GP_LANE_NUMBERS;
  const gp_f32 words = gp_read_part((const float *)from, 3 * GP_LANES / 4);
  return (gp_i32)gp_pick(words, words, bytes >> 2) >> 8 * (bytes & 3) & 0xff;
}

GP_INLINE void gp_interleave_channels(float *to, const uint8_t *const rows[GP_WORD], int64_t count,
                                      int stride, int32_t flip) {
  for (int64_t next = 0; next < count; next += GP_LANES) {
    const int64_t i = gp_smaller(next, count - GP_LANES);
    gp_i32 words = {0};
    GP_UNROLLED(n, GP_WORD) words |= gp_read_pixels(rows[n] + i * stride, stride) << 8 * n;
    gp_write_words(to + i, words ^ flip);
  }
}

/* Channels beyond the image's repeat its last, and meet weights of 0. */
GP_INLINE void gp_copy_pixels(const gp_conv_plan *c, float *to, const char *from, int64_t word,
                              int64_t stride, int64_t count) {
  const int64_t area = c->axes[GP_Y].input * c->axes[GP_X].input;
  const int64_t last = c->conv->in_channels - 1 - word * GP_WORD;
  const int32_t flip = ((const gp_intconv_plan *)c)->zeros.flip * GP_ONES;
  const uint8_t *rows[GP_WORD];
  GP_UNROLLED(n, GP_WORD) rows[n] = (const uint8_t *)from + gp_smaller(n, last) * area;
  const int64_t fitting = stride == 1 ? count : count - 1; /* the last gap may be outside */
  const int64_t done = stride <= 4 && fitting >= GP_LANES ? fitting : 0;
  GP_UNROLLED(n, 4)
    if (stride == n + 1) gp_interleave_channels(to, rows, done, n + 1, flip);
  for (int64_t i = done; i < count; i++) {
    uint32_t bytes = 0;
    GP_UNROLLED(n, GP_WORD) bytes |= (uint32_t)rows[n][i * stride] << 8 * n;
    ((uint32_t *)to)[i] = bytes ^ flip;
  }
}

/* Multiplies the slab by some filters, with the terms of their zero points, into the block. */
static void gp_convolve_bytes(const gp_intconv_plan *w, const gp_intconv_buffers *b,
                              const void *weights, gp_integer_details terms, int64_t filters,
                              int64_t positions) {
  const gp_conv_plan *c = &w->plan;
  const bool widens = gp_takes_shorts(w->form);
  if (widens) gp_widen_items(b->shorts, weights, filters * c->depth);
  terms.form = w->form;
  const gp_gemm_args p = {
      .product = &gp_integer,
      .details = &terms,
      .left = widens ? b->shorts : weights,
      .left_stride = widens ? 2 * c->depth : c->depth,
      .right = b->slab,
      .panel_stride = GP_PANEL,
      .offsets = w->offsets,
      .depth = c->depth,
      .result = b->block,
      .result_stride = c->span,
  };
  gp_gemm(&p, filters, positions, NULL);
}

/* Fills the slab. The sum of each window is its product with a filter of ones. */
GP_OUT_OF_LINE void gp_load_box(const gp_intconv_plan *w, const gp_conv_box *box,
                                const gp_intconv_buffers *b) {
  const gp_conv_plan *c = &w->plan;
  const int64_t area = c->axes[GP_Y].input * c->axes[GP_X].input,
                positions = gp_positions_in(c, box);
  const uint8_t *image = w->image + box->item * c->conv->in_channels * area;
  gp_fill_slab(c, box, b->slab, image, 1, (gp_i32){0} + w->zeros.of_tensor * GP_ONES);
  if (!w->needs_window_sums) return;
  gp_convolve_bytes(w, b, w->ones, (gp_integer_details){0}, 1, positions);
  for (int64_t i = 0; i < gp_round_up(positions, GP_PANEL); i += GP_LANES)
    gp_write_words(b->window_sums + i, __builtin_convertvector(gp_read(b->block + i), gp_i32));
}

static void gp_intconv_parts(void *argument, int64_t first, int64_t end) {
  const gp_intconv_plan *w = argument;
  const gp_conv_plan *c = &w->plan;
  gp_intconv_buffers b;
  const gp_buffer buffers[] = {
      {&b.slab, gp_round_up(gp_slab_size(c), GP_LINE_FLOATS) + GP_PANEL},
      {&b.block, c->block_filters * c->span},
      {&b.window_sums, c->span},
      {&b.shorts, gp_takes_shorts(w->form) ? 2 * (c->block_filters * c->depth + GP_LANES) : 0},
  };
  gp_workspace workspace;
  if (!gp_workspace_require(c->epilogue.call, &workspace, buffers, GP_COUNT_OF(buffers))) return;
  gp_trace("intconv");
  for (int64_t part = first; part < end; part++) {
    const gp_conv_box box = gp_box_at(c, part);
    if (part == first || box.filter == 0) gp_load_box(w, &box, &b);
    const int64_t last_filter = gp_smaller(box.filter + c->part_filters, c->filters);
    for (int64_t filter = box.filter; filter < last_filter; filter += c->block_filters) {
      const int64_t filters = gp_smaller(c->block_filters, last_filter - filter);
      const gp_integer_details terms = {
          .row_factors = w->needs_window_sums ? w->filter_factors + filter : NULL,
          .column_factors = b.window_sums,
          .terms = w->filter_terms + filter,
      };
      gp_convolve_bytes(w, &b, w->weights + filter * c->depth * GP_WORD, terms, filters,
                        gp_positions_in(c, &box));
      gp_finish_box(c, &box, filter, filters, b.block, NULL);
    }
  }
  gp_workspace_close(&workspace);
}

static void gp_list_filter_terms(gp_intconv_plan *w) {
  const gp_conv_plan *c = &w->plan;
  const int64_t channels = c->conv->in_channels, taps = gp_tap_count(c), bytes = c->depth * GP_WORD;
  memset(w->ones, 0, bytes);
  for (int64_t tap = 0; tap < taps; tap++) memset(w->ones + tap * c->inputs, 1, channels);
  w->needs_window_sums = gp_list_weight_factors(&w->zeros, c->filters, w->filter_factors);
  for (int64_t f = 0; f < c->filters; f++) {
    const int32_t centred =
        gp_sum_row(w->weights + f * bytes, bytes) + taps * channels * w->filter_factors[f];
    w->filter_terms[f] = -w->zeros.of_tensor * centred;
  }
}

OrtStatus *GP_EXTERN(gp_run_intconv)(gp_call *call) {
  const gp_intconv_parameters *op = call->kernel->parameters;
  const gp_view *image = gp_anchor_operand(call, GP_TENSOR);
  const gp_view *weights = gp_anchor_operand(call, GP_WEIGHTS);
  gp_intconv_plan w = {.plan.conv = &op->conv,
                       .form = gp_best_dot(call->state, op->has_small_weights)};
  gp_conv_plan *c = &w.plan;
  gp_shape shape = image->shape;
  if (gp_measure_conv(c, &shape, GP_WORD) ||
      gp_size(&weights->shape) != c->filters * c->depth * GP_WORD ||
      !gp_find_zero_points(&w.zeros, call, op->weights_were_unsigned, c->filters))
    return gp_refuse(call, "the operands of a ConvInteger do not fit");
  c->slice_depth = 2 * c->depth; /* The filters of a block stay in the cache, even as shorts. */
  gp_plan_boxes(c);
  const int64_t tasks = gp_plan_parts(call, c, shape.dims[shape.rank - 1], GP_INTEGER_ROWS);
  if (gp_slab_size(c) > INT32_MAX)
    return gp_refuse(call, "the window of a convolution is too large");
  ORT_TRY(gp_start_epilogue(call, &c->epilogue, &shape));

  const gp_buffer buffers[] = {{&w.offsets, c->depth},
                               {&w.ones, c->depth},
                               {&w.filter_terms, c->filters},
                               {&w.filter_factors, c->filters}};
  ORT_TRY(gp_allocate_buffers(call, buffers, GP_COUNT_OF(buffers)));
  w.image = (const uint8_t *)image->data;
  w.weights = (const uint8_t *)weights->data;
  gp_list_offsets(c, w.offsets, c->inputs, 1, c->inputs, 1);
  gp_list_filter_terms(&w);
  return gp_run_with_epilogue(&c->epilogue,
                              (gp_job){gp_intconv_parts, &w, gp_size(&c->grid), tasks});
}
