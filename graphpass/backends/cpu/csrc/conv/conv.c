/* A convolution is computed as a matrix product, without an im2col matrix ever being written.
 *
 * A filter is the weights of one output channel. Its depth is the input channels of its group times
 * the taps of the window. A transposed convolution is a plain one with a filter for each output
 * channel and each phase of its stride, whose results are woven together at the end.
 *
 *     for each box of output positions              plan.h, and gp_conv_parts for the threads
 *       copy the image under it into the slab       slab.h
 *       for each block of filters
 *         for each slice of the depth               product/driver.c
 *           for each strip of positions
 *             for each tile of filters              microkernel.h
 *         run the epilogue on the block             slab.h
 *
 * That is the variant "direct". Each of the others changes one thing:
 *
 *     winograd   The slab and the filters are transformed first, and the results after: winograd.h.
 *     tiny       The positions would not fill a vector, so their windows are gathered as rows.
 *     by-filter  A group has too few filters for a panel, as in a depthwise convolution.
 *     int16/8    The slab is rounded, as the filters are, for a quantized product: quantized.h.
 *     flushed    Subnormals are taken for zero where that cannot matter: subnormals.h.
 *
 * Where Winograd or flushing cannot vouch for a block, it is computed again directly. */
#include "conv/conv.h"

#include "conv/quantized.h"
#include "conv/winograd.h"
#include "loops/workspace.h"
#include "simd/subnormals.h"

/* These are the buffers in a task's workspace. */
typedef struct {
  float *slab, *block, *spare, *bias;
  int32_t *offsets; /* into the slab, for each step of the depth */
  float *planes, *products, *winograd_weights, *zeros; /* for Winograd */
  int32_t *winograd_offsets;
  float *rounded;
} gp_conv_buffers;

static const float *gp_image_of(const gp_conv_plan *c, const gp_conv_box *box) {
  return c->image + (box->item * c->conv->groups + box->group) * c->inputs * c->axes[GP_Y].input *
                        c->axes[GP_X].input;
}

GP_INLINE void gp_copy_pixels(const gp_conv_plan *c, float *to, const char *from, int64_t word,
                              int64_t stride, int64_t count) {
  gp_copy_floats(to, (const float *)from, stride, count);
}

GP_OUT_OF_LINE void gp_copy_box(const gp_conv_plan *c, const gp_conv_box *box, float *slab) {
  gp_fill_slab(c, box, slab, gp_image_of(c, box), sizeof(float), (gp_i32){0});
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

/* The filters are the columns here, so the results are turned afterwards. */
static void gp_convolve_tiny(const gp_conv_plan *c, const gp_conv_buffers *buffers,
                             const float *weights, int64_t filters) {
  const int64_t height = c->axes[GP_Y].positions, width = c->axes[GP_X].positions;
  const float *turned = buffers->spare;
  const gp_gemm_args p = {
      .product = &GP_EXTERN(gp_float32),
      .left = buffers->slab,
      .left_stride = c->depth,
      .right = weights,
      .panel_stride = c->depth * GP_PANEL,
      .depth = c->depth,
      .result = buffers->spare,
      .result_stride = c->block_filters,
  };
  gp_gemm(&p, height * width, filters, weights);
  for (int64_t y = 0; y < height; y++)
    for (int64_t x = 0; x < width; x++, turned += c->block_filters)
      for (int64_t f = 0; f < filters; f++)
        buffers->block[f * c->span + y * c->pitch + x] = turned[f] + buffers->bias[f];
}

/* Transforms the weights of a few channels at a time, which then stay in the cache. `after` is the
 * next block's weights. Returns whether the results hold. */
static bool gp_convolve_winograd(const gp_conv_plan *c, const gp_conv_buffers *buffers,
                                 gp_gemm_args p, int64_t filters, int64_t count,
                                 const float *after) {
  const int64_t stride = p.left_stride;
  const float *weights = p.left;
  gp_conv_details details = *(gp_conv_details *)p.details;
  details.bias = buffers->zeros;
  details.step = gp_prefetch_step(count);
  p.details = &details;
  p.right = buffers->planes;
  p.slice = 0;
  p.result_stride = c->winograd.span;
  for (int64_t channel = 0, channels; channel < c->inputs; channel += channels) {
    channels = gp_smaller(c->winograd.slice_channels, c->inputs - channel);
    p.left_stride = channels * gp_terms_before(c, GP_WINOGRAD_PRODUCTS) * GP_PANEL;
    p.accumulates = channel > 0;
    for (int64_t panel = 0; panel * GP_PANEL < filters; panel++)
      gp_winograd_transform_weights(c, weights + panel * stride, channels,
                                    buffers->winograd_weights + panel * p.left_stride);
    weights += channels * (stride / c->inputs);
    const float *next = channel + channels < c->inputs ? weights : after;
    for (int m = 0; m < GP_WINOGRAD_PRODUCTS; m++) {
      int64_t before = gp_terms_before(c, m), terms = gp_terms_before(c, m + 1) - before;
      p.left = buffers->winograd_weights + channels * before * GP_PANEL;
      p.depth = channels * terms;
      p.offsets = buffers->winograd_offsets + c->inputs * before + channel * terms;
      p.result = buffers->products + m * c->block_filters * c->winograd.span;
      gp_gemm(&p, filters, count, next + channels * before * GP_PANEL);
    }
  }
  return gp_winograd_transform_output(c, count, filters, buffers->products, buffers->bias,
                                      buffers->block);
}

/* Leaves the results of `filters` filters, from `filter` on, in the block. */
static void gp_convolve(const gp_conv_plan *c, const gp_conv_box *box,
                        const gp_conv_buffers *buffers, int64_t filter, int64_t filters,
                        gp_prefetcher *prefetcher) {
  int64_t positions = gp_positions_in(c, box);
  int64_t phases = c->axes[GP_Y].phases * c->axes[GP_X].phases;
  int64_t first = box->group * c->filters + filter;
  int64_t panel = c->conv->in_panels ? GP_PANEL : 1;
  for (int64_t f = 0; f < gp_round_up(filters, panel); f++) {
    int64_t channel = phases > 1 ? (first + f) / phases : first + f; /* a division is slow */
    buffers->bias[f] = c->bias && f < filters ? c->bias[channel] : 0;
  }
  gp_conv_details details = {.bias = buffers->bias, .next_stride = c->depth * GP_PANEL};
  gp_gemm_args p = {
      .product = &gp_filter_panels,
      .details = &details,
      .left = c->weights + (box->group * gp_round_up(c->filters, panel) + filter) * c->depth,
      .left_stride = c->depth * panel,
      .right = buffers->slab,
      .offsets = buffers->offsets,
      .depth = c->depth,
      .slice = c->slice_depth,
      .result = buffers->block,
      .result_stride = c->span,
      .prefetcher = prefetcher->count ? prefetcher : NULL,
  };
  if (gp_is_quantized(c->packing.product)) {
    p.right = buffers->rounded;
    return gp_convolve_rounded(c, p, buffers->bias, first, filters, positions);
  }
  int64_t tile =
      c->conv->in_panels ? GP_CONV_FILTERS * GP_CONV_STRIP : GP_LONE_FILTER_VECTORS * GP_LANES;
  if (prefetcher->count)
    gp_prefetch_set_rate(prefetcher,
                         gp_divide_up(filters * positions * c->depth, tile * c->slice_depth));

  if (!c->conv->in_panels) {
    gp_trace("conv/by-filter");
    for (int64_t f = 0; f < filters; f++) gp_convolve_filter(p, f, positions);
    return;
  }
  if (c->is_tiny) {
    gp_trace("conv/tiny");
    return gp_convolve_tiny(c, buffers, p.left, filters);
  }
  const float *after = p.left + (filter + filters < c->filters ? filters : -filter) * c->depth;
  if (c->winograd.run && gp_convolve_winograd(c, buffers, p, filters, gp_pair_count(c, box), after))
    return gp_trace("conv/winograd");
  gp_trace("conv/direct");
  details.step = gp_prefetch_step(positions);
  gp_gemm(&p, filters, positions, after);
}

/* Does the same with subnormals taken for zero. Returns whether the results hold. */
static bool gp_convolve_flushed(const gp_conv_plan *c, const gp_conv_box *box,
                                const gp_conv_buffers *buffers, int64_t filter, int64_t filters,
                                gp_prefetcher *prefetcher) {
  uint32_t mode = gp_start_flushing();
  gp_convolve(c, box, buffers, filter, filters, prefetcher);
  gp_set_float_mode(mode);
  for (int64_t f = 0; f < filters; f++)
    for (int64_t y = 0; y < box->size[GP_Y]; y++)
      if (!gp_all_at_least(buffers->block + f * c->span + y * c->pitch, box->size[GP_X],
                           c->least_safe_sum))
        return false;
  gp_trace("conv/flushed");
  return true;
}

/* Prefetches what the epilogue needs for these filters, and their share of the image under the next
 * box. */
static void gp_plan_prefetch(const gp_conv_plan *c, const gp_conv_box *box, const gp_conv_box *next,
                             int64_t filter, int64_t filters, gp_prefetcher *prefetcher) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t start[2], size[2], area = y->input * x->input, phases = y->phases * x->phases;
  gp_prefetch_reset(prefetcher);
  if (next && area * c->conv->in_channels > GP_CACHED_FLOATS) {
    for (int a = 0; a < 2; a++) {
      const gp_conv_axis *axis = &c->axes[a];
      start[a] = gp_larger(next->start[a] * axis->stride - axis->pad, 0);
      size[a] = gp_smaller((next->size[a] + axis->halo) * axis->stride, axis->input - start[a]);
    }
    int64_t first = c->inputs * filter / c->filters;
    int64_t channels = c->inputs * (filter + filters) / c->filters - first;
    const float *image = gp_image_of(c, next) + first * area + start[GP_Y] * x->input + start[GP_X];
    gp_footprint footprint = {
        .start = image,
        .length = size[GP_X],
        .rows = size[GP_Y],
        .row_stride = x->input,
        .planes = channels,
        .plane_stride = area,
    };
    gp_prefetch_add(prefetcher, footprint);
  }
  if (!c->epilogue.dense_count) return;
  for (int a = 0; a < 2; a++) {
    start[a] = box->start[a] * c->axes[a].phases;
    size[a] = box->size[a] * c->axes[a].phases;
  }
  int64_t channel = box->item * c->conv->out_channels + (box->group * c->filters + filter) / phases;
  gp_footprint results = {
      .length = size[GP_X],
      .rows = size[GP_Y],
      .row_stride = x->output,
      .planes = filters / phases,
      .plane_stride = y->output * x->output,
  };
  gp_prefetch_operands(&c->epilogue, prefetcher,
                       (channel * y->output + start[GP_Y]) * x->output + start[GP_X], results);
}

/* Returns whether there was the memory. */
static bool gp_open_buffers(const gp_conv_plan *c, gp_workspace *workspace,
                            gp_conv_buffers *buffers) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t slab = gp_round_up(gp_slab_size(c), GP_LINE_FLOATS);
  /* gp_interleave and gp_all_at_least take whole vectors, so they go beyond the last result. */
  int64_t block = c->block_filters * c->span + GP_LINE_FLOATS;
  int64_t spare = GP_TINY_POSITIONS * c->block_filters;
  if (y->phases * x->phases > 1) spare = gp_larger(spare, block + x->phases * GP_LANES);
  int64_t products = c->winograd.run ? GP_WINOGRAD_PRODUCTS : 0;
  int64_t terms = gp_terms_before(c, products);
  int64_t planes = products * c->inputs * c->winograd.plane;
  const gp_buffer sizes[] = {
      {.pointer = &buffers->slab, .floats = slab},
      {.pointer = &buffers->rounded,
       .floats = gp_is_quantized(c->packing.product) ? gp_rounded_size(c) : 0},
      {.pointer = &buffers->planes, .floats = planes},
      {.pointer = &buffers->products, .floats = products * c->block_filters * c->winograd.span},
      {.pointer = &buffers->winograd_weights,
       .floats = c->block_filters * c->winograd.slice_channels * terms},
      {.pointer = &buffers->block, .floats = block},
      {.pointer = &buffers->spare, .floats = spare},
      {.pointer = &buffers->bias, .floats = c->block_filters},
      {.pointer = &buffers->zeros, .floats = c->block_filters},
      {.pointer = &buffers->offsets, .floats = c->depth},
      {.pointer = &buffers->winograd_offsets, .floats = c->inputs * terms},
  };
  _Static_assert(sizeof(int32_t) == sizeof(float), "the offsets are counted as floats");
  if (!gp_workspace_require(c->epilogue.call, workspace, sizes, GP_COUNT_OF(sizes))) return false;

  const gp_packing *f = &c->packing;
  if (gp_is_quantized(f->product))
    gp_list_offsets(c, buffers->offsets, f->blocks, gp_block_lines(f), f->blocks, 1);
  else if (!c->is_tiny) gp_list_offsets(c, buffers->offsets, c->inputs, 1, 1, gp_tap_count(c));
  if (c->winograd.run) {
    gp_winograd_list_offsets(c, buffers->winograd_offsets);
    /* As in the slab, the lanes beyond the box get zeros. */
    memset(buffers->planes, 0, planes * sizeof(float));
    memset(buffers->zeros, 0, c->block_filters * sizeof(float));
  }
  return true;
}

static void gp_conv_parts(void *argument, int64_t first, int64_t end) {
  const gp_conv_plan *c = argument;
  gp_workspace workspace;
  gp_conv_buffers buffers;
  if (!gp_open_buffers(c, &workspace, &buffers)) return;

  gp_conv_box next = gp_box_at(c, first);
  for (int64_t part = first; part < end; part++) {
    gp_conv_box box = next;
    if (part + 1 < end) next = gp_box_at(c, part + 1);
    if (part == first || box.filter == 0) {
      if (c->is_tiny) gp_gather_windows(c, &box, buffers.slab);
      else gp_copy_box(c, &box, buffers.slab);
      if (c->winograd.run) gp_winograd_transform_input(c, &box, buffers.slab, buffers.planes);
      if (gp_is_quantized(c->packing.product)) gp_round_slab(c, buffers.slab, buffers.rounded);
    }
    int64_t last_filter = gp_smaller(box.filter + c->part_filters, c->filters);
    for (int64_t filter = box.filter, filters; filter < last_filter; filter += filters) {
      filters = gp_smaller(c->block_filters, last_filter - filter);
      gp_prefetcher prefetcher;
      gp_plan_prefetch(c, &box, part + 1 < end ? &next : NULL, filter, filters, &prefetcher);
      if (!c->least_safe_sum ||
          !gp_convolve_flushed(c, &box, &buffers, filter, filters, &prefetcher))
        gp_convolve(c, &box, &buffers, filter, filters, &prefetcher);
      gp_finish_box(c, &box, filter, filters, buffers.block, buffers.spare);
    }
  }
  gp_workspace_close(&workspace);
}

OrtStatus *GP_EXTERN(gp_run_conv)(gp_call *call) {
  const gp_conv_parameters *conv = call->kernel->parameters;
  const gp_view *image = gp_anchor_operand(call, 0), *weights = gp_anchor_operand(call, 1);
  const gp_view *bias = gp_anchor_operand(call, 2);
  gp_conv_plan c = {.conv = conv};
  gp_shape shape = image->shape;
  const char *problem = gp_measure_conv(&c, &shape, 1);
  if (problem) return gp_refuse(call, problem);
  int64_t stored_filters = gp_round_up(c.filters, conv->in_panels ? GP_PANEL : 1);
  c.packing = gp_packing_for(conv->product, call->state, c.inputs);
  int64_t words = gp_filter_words(&c);
  if (!gp_find_factors(&c.packing, weights, conv->groups * stored_filters * words) ||
      (bias && gp_size(&bias->shape) != conv->out_channels))
    return gp_refuse(call, "the weights of a convolution do not fit it");

  ORT_TRY(gp_start_epilogue(call, &c.epilogue, &shape));
  c.image = (float *)image->data;
  c.weights = (float *)weights->data;
  c.bias = bias ? (float *)bias->data : NULL;
  if (conv->flush_subnormals)
    c.least_safe_sum =
        gp_least_safe_sum(c.depth, gp_largest_magnitude(c.image, gp_size(&image->shape), 1, 0),
                          gp_largest_magnitude(c.weights, gp_size(&weights->shape), 1, 0));
  gp_plan_boxes(&c);
  gp_plan_slices(&c);
  const int tile = conv->in_panels                  ? GP_PANEL
                   : gp_is_quantized(conv->product) ? GP_QUANTIZED_ROWS
                                                    : 1;
  int64_t tasks = gp_plan_parts(call, &c, shape.dims[shape.rank - 1], tile);
  /* Offsets into the slab, and into its transform, have 32 bits. */
  if (gp_slab_size(&c) > INT32_MAX / (c.winograd.run ? 2 * GP_WINOGRAD_PRODUCTS : 1))
    return gp_refuse(call, "the window of a convolution is too large");
  gp_job job = {.run = gp_conv_parts, .argument = &c, .items = gp_size(&c.grid), .tasks = tasks};
  return gp_run_with_epilogue(&c.epilogue, job);
}
