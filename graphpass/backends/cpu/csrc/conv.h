/* Direct convolution in ONNX's own layout: a slab for each box, a block of channels at a time. */
#pragma once

#include "pairs.h"
#include "subnormals.h"

/* What a task works in. */
typedef struct {
  float *slab, *block, *spare, *bias;
  int32_t *offsets;
  float *planes, *products, *pair_weights, *zeros; /* for pairs */
  int32_t *pair_offsets;
} gp_conv_room;

static void gp_convolve_few(const gp_convolution *c, const gp_windows *w, int64_t rows, float *turned) {
  const int64_t height = c->axes[GP_Y].positions, width = c->axes[GP_X].positions;
  gp_product p = {w->slab, c->depth, w->weights, c->depth * GP_PANEL, c->depth, turned, c->block_rows};
  gp_multiply(&p, height * width, rows, w->weights);
  for (int64_t y = 0; y < height; y++)
    for (int64_t x = 0; x < width; x++, turned += c->block_rows)
      for (int64_t r = 0; r < rows; r++) w->result[r * c->span + y * c->pitch + x] = turned[r] + w->bias[r];
}

/* Both take a few terms at a time, which stay in the cache. `after` is the next block's weights. */
static void gp_convolve_directly(const gp_convolution *c, gp_windows w, int64_t rows, int64_t positions,
                                 const float *after) {
  const int64_t stride = c->depth * GP_PANEL;
  for (int64_t left = c->depth; left > 0; left -= w.depth) {
    w.depth = gp_smaller(c->pass_depth, left);
    const float *next = w.weights + w.depth * GP_PANEL;
    gp_convolve_panels(&w, stride, rows, positions, left > w.depth ? next : after, stride);
    w.weights = next, w.offsets += w.depth, w.bias = NULL;
  }
}

/* Returns whether the results hold. */
static bool gp_convolve_pairs(const gp_convolution *c, const gp_conv_room *room, gp_windows w, int64_t rows,
                              int64_t count, const float *after) {
  const int64_t stride = c->depth * GP_PANEL;
  const float *weights = w.weights;
  w.slab = room->planes, w.result_stride = c->pairs.span, w.bias = room->zeros;
  for (int64_t channel = 0, channels; channel < c->inputs; channel += channels, w.bias = NULL) {
    channels = gp_smaller(c->pairs.pass_channels, c->inputs - channel);
    int64_t paired_stride = channels * gp_terms_before(c, GP_PAIR_PRODUCTS) * GP_PANEL;
    for (int64_t panel = 0; panel * GP_PANEL < rows; panel++)
      gp_pair_weights(c, weights + panel * stride, channels, room->pair_weights + panel * paired_stride);
    weights += channels * (stride / c->inputs);
    const float *next = channel + channels < c->inputs ? weights : after;
    for (int m = 0; m < GP_PAIR_PRODUCTS; m++) {
      int64_t before = gp_terms_before(c, m), terms = gp_terms_before(c, m + 1) - before;
      w.weights = room->pair_weights + channels * before * GP_PANEL, w.depth = channels * terms;
      w.offsets = room->pair_offsets + c->inputs * before + channel * terms;
      w.result = room->products + m * c->block_rows * c->pairs.span;
      gp_convolve_panels(&w, paired_stride, rows, count, next + channels * before * GP_PANEL, stride);
    }
  }
  return gp_unpair(c, count, rows, room->products, room->bias, room->block);
}

/* Leaves `rows` rows of results, from `row` on, in the block. */
static void gp_convolve(const gp_convolution *c, const gp_conv_box *box, const gp_conv_room *room, int64_t row,
                        int64_t rows, gp_ahead *ahead) {
  int64_t positions = gp_positions_in(c, box);
  int64_t phases = c->axes[GP_Y].phases * c->axes[GP_X].phases, first = box->group * c->rows + row;
  int64_t panel = c->conv->is_packed ? GP_PANEL : 1;
  for (int64_t r = 0; r < gp_round_up(rows, panel); r++)
    room->bias[r] = c->bias && r < rows ? c->bias[phases > 1 ? (first + r) / phases : first + r] : 0;
  const float *weights = c->weights + (box->group * gp_round_up(c->rows, panel) + row) * c->depth;
  gp_windows w = {weights, room->slab, room->offsets, c->depth, room->bias, room->block, c->span, .ahead = ahead};
  int64_t tile = c->conv->is_packed ? GP_WINDOW_ROWS * GP_STRIP : GP_LONE_ROW_VECTORS * GP_LANES;
  if (ahead->count) gp_spread_over(ahead, gp_divide_up(rows * positions * c->depth, tile * c->pass_depth));

  if (!c->conv->is_packed) {
    for (int64_t r = 0; r < rows; r++, w.weights += c->depth, w.bias++, w.result += c->span)
      gp_convolve_row(w, positions);
  } else if (c->has_few) {
    gp_convolve_few(c, &w, rows, room->spare);
  } else {
    const float *after = weights + (row + rows < c->rows ? rows : -row) * c->depth;
    if (!c->pairs.run || !gp_convolve_pairs(c, room, w, rows, gp_pair_count(c, box), after))
      gp_convolve_directly(c, w, rows, positions, after);
  }
}

/* The same with subnormals taken for zero. Returns whether the results hold. */
static bool gp_convolve_flushed(const gp_convolution *c, const gp_conv_box *box, const gp_conv_room *room,
                                int64_t row, int64_t rows, gp_ahead *ahead) {
  uint32_t mode = gp_start_flushing();
  gp_convolve(c, box, room, row, rows, ahead);
  gp_set_float_mode(mode);
  for (int64_t r = 0; r < rows; r++)
    for (int64_t y = 0; y < box->size[GP_Y]; y++)
      if (!gp_all_reach(room->block + r * c->span + y * c->pitch, box->size[GP_X], c->least_safe_sum)) return false;
  return true;
}

/* Turns the rows of the block, one for each phase, into channels. */
static void gp_weave(const gp_convolution *c, const gp_conv_box *box, const float *block, int64_t rows,
                     float *woven, int64_t strides[3]) {
  int64_t py = c->axes[GP_Y].phases, px = c->axes[GP_X].phases;
  strides[1] = box->size[GP_X] * px, strides[2] = box->size[GP_Y] * py * strides[1];
  for (int64_t r = 0; r < rows; r += py * px)
    for (int64_t y = 0; y < box->size[GP_Y]; y++)
      for (int64_t phase = 0; phase < py; phase++, woven += strides[1])
        gp_interleave(woven, block + (r + phase * px) * c->span + y * c->pitch, c->span, px, box->size[GP_X]);
}

static void gp_finish_box(const gp_convolution *c, const gp_conv_box *box, int64_t row, int64_t rows,
                          float *block, float *spare) {
  int64_t phases = c->axes[GP_Y].phases * c->axes[GP_X].phases;
  int64_t strides[3] = {1, c->pitch, c->span}, start[GP_MAX_RANK];
  if (phases > 1) gp_weave(c, box, block, rows, spare, strides);
  gp_view tile = {(char *)(phases > 1 ? spare : block), sizeof(float), {.rank = 0}};
  for (int a = GP_X; a >= 2 - c->conv->spatial_axes; a--) {
    const gp_conv_axis *axis = &c->axes[a];
    int n = tile.shape.rank++;
    int64_t first = box->start[a] * axis->phases - axis->crop;
    int64_t end = gp_smaller(first + box->size[a] * axis->phases, axis->output);
    start[n] = gp_larger(first, 0);
    tile.strides[n] = strides[n] * sizeof(float);
    gp_narrow(&tile, n, start[n] - first, gp_larger(end - start[n], 0));
  }
  int n = tile.shape.rank;
  tile.shape.rank += 2;
  start[n] = (box->group * c->rows + row) / phases, tile.shape.dims[n] = rows / phases;
  tile.strides[n] = strides[2] * sizeof(float);
  start[n + 1] = box->item, tile.shape.dims[n + 1] = 1;
  if (gp_size(&tile.shape)) gp_finish_tile(&c->epilogue, &tile, start, 0, gp_size(&tile.shape));
}

/* Expects what the epilogue needs for these rows, and their share of the image under the next box. */
static void gp_look_ahead(const gp_convolution *c, const gp_conv_box *box, const gp_conv_box *next, int64_t row,
                          int64_t rows, gp_ahead *ahead) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t start[2], size[2], area = y->input * x->input, phases = y->phases * x->phases;
  gp_start_ahead(ahead);
  if (next && area * c->conv->in_channels > GP_CACHED_FLOATS) {
    for (int a = 0; a < 2; a++) {
      const gp_conv_axis *axis = &c->axes[a];
      start[a] = gp_larger(next->start[a] * axis->stride - axis->pad, 0);
      size[a] = gp_smaller((next->size[a] + axis->halo) * axis->stride, axis->input - start[a]);
    }
    int64_t first = c->inputs * row / c->rows, channels = c->inputs * (row + rows) / c->rows - first;
    const float *image = gp_image_of(c, next) + first * area + start[GP_Y] * x->input + start[GP_X];
    gp_expect(ahead, (gp_region){image, size[GP_X], size[GP_Y], x->input, channels, area});
  }
  if (!c->epilogue.dense_count) return;
  for (int a = 0; a < 2; a++) start[a] = box->start[a] * c->axes[a].phases, size[a] = box->size[a] * c->axes[a].phases;
  int64_t channel = box->item * c->conv->out_channels + (box->group * c->rows + row) / phases;
  gp_region results = {NULL, size[GP_X], size[GP_Y], x->output, rows / phases, y->output * x->output};
  gp_expect_operands(&c->epilogue, ahead, (channel * y->output + start[GP_Y]) * x->output + start[GP_X], results);
}

/* Returns whether there was the memory. */
static bool gp_prepare_room(gp_convolution *c, gp_scratch *scratch, gp_conv_room *room) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t slab = gp_round_up(gp_slab_size(c), 16);
  int64_t block = c->block_rows * c->span + 16, spare = GP_FEW_POSITIONS * c->block_rows;
  if (y->phases * x->phases > 1) spare = gp_larger(spare, block + x->phases * GP_LANES);
  int64_t products = c->pairs.run ? GP_PAIR_PRODUCTS : 0, terms = gp_terms_before(c, products);
  int64_t planes = products * c->inputs * c->pairs.plane;
  const struct { void *start; int64_t floats; } parts[] = {
    {&room->slab, slab}, {&room->planes, planes}, {&room->products, products * c->block_rows * c->pairs.span},
    {&room->pair_weights, c->block_rows * c->pairs.pass_channels * terms}, {&room->block, block}, {&room->spare, spare},
    {&room->bias, c->block_rows}, {&room->zeros, c->block_rows}, {&room->offsets, c->depth},
    {&room->pair_offsets, c->inputs * terms},
  };
  const int count = sizeof parts / sizeof *parts;
  int64_t floats = 0;
  for (int i = 0; i < count; i++) floats += parts[i].floats;
  float *next = gp_reserve(&c->epilogue, scratch, floats);
  if (!next) return false;
  for (int i = 0; i < count; next += parts[i++].floats) memcpy(parts[i].start, &next, sizeof next);

  if (!c->has_few) gp_list_offsets(c, room->offsets);
  if (c->pairs.run) {
    gp_list_pair_offsets(c, room->pair_offsets);
    memset(room->planes, 0, planes * sizeof(float)); /* as in the slab, for the lanes beyond the box */
    memset(room->zeros, 0, c->block_rows * sizeof(float));
  }
  return true;
}

static void gp_conv_parts(void *argument, int64_t first, int64_t end) {
  gp_convolution *c = argument;
  gp_scratch scratch;
  gp_conv_room room;
  if (!gp_prepare_room(c, &scratch, &room)) return;

  gp_conv_box next = gp_box_at(c, first);
  for (int64_t part = first; part < end; part++) {
    gp_conv_box box = next;
    if (part + 1 < end) next = gp_box_at(c, part + 1);
    if (part == first || box.row == 0) {
      (c->has_few ? gp_gather_windows : gp_fill_slab)(c, &box, room.slab);
      if (c->pairs.run) gp_pair_slab(c, &box, room.slab, room.planes);
    }
    int64_t last_row = gp_smaller(box.row + c->part_rows, c->rows);
    for (int64_t row = box.row, rows; row < last_row; row += rows) {
      rows = gp_smaller(c->block_rows, last_row - row);
      gp_ahead ahead;
      gp_look_ahead(c, &box, part + 1 < end ? &next : NULL, row, rows, &ahead);
      if (!c->least_safe_sum || !gp_convolve_flushed(c, &box, &room, row, rows, &ahead))
        gp_convolve(c, &box, &room, row, rows, &ahead);
      gp_finish_box(c, &box, row, rows, room.block, room.spare);
    }
  }
  free(scratch.heap);
}

OrtStatus *GP_EXTERN(gp_run_conv)(gp_call *call) {
  const gp_conv *conv = &call->kernel->conv;
  const gp_view *image = gp_operand_of_product(call, 0), *weights = gp_operand_of_product(call, 1);
  const gp_view *bias = call->kernel->operands.count > 2 ? gp_operand_of_product(call, 2) : NULL;
  gp_convolution c = {.conv = conv};
  gp_shape shape = image->shape;
  int spatial = conv->spatial_axes;
  if (shape.rank != spatial + 2 || shape.dims[spatial] != conv->in_channels)
    return gp_refuse(call, "the input of a convolution has the wrong rank or number of channels");
  gp_conv_axis *y = &c.axes[GP_Y], *x = &c.axes[GP_X];
  if (!gp_measure_axis(x, conv, GP_X, shape.dims[0]) ||
      !gp_measure_axis(y, conv, GP_Y, spatial == 2 ? shape.dims[1] : 1))
    return gp_refuse(call, "the input of a convolution is smaller than its window");
  shape.dims[spatial - 1] = y->output, shape.dims[0] = x->output;
  shape.dims[spatial] = conv->out_channels;

  c.inputs = conv->in_channels / conv->groups;
  c.rows = conv->out_channels / conv->groups * y->phases * x->phases;
  c.depth = c.inputs * y->taps * x->taps;
  int64_t stored_rows = gp_round_up(c.rows, conv->is_packed ? GP_PANEL : 1);
  if (gp_size(&weights->shape) != conv->groups * stored_rows * c.depth ||
      (bias && gp_size(&bias->shape) != conv->out_channels))
    return gp_refuse(call, "the weights of a convolution do not fit it");

  ORT_TRY(gp_start_epilogue(call, &c.epilogue, &shape));
  c.image = (float *)image->data, c.weights = (float *)weights->data;
  c.bias = bias ? (float *)bias->data : NULL;
  if (conv->has_subnormals)
    c.least_safe_sum = gp_least_safe_sum(c.depth, c.image, gp_size(&image->shape), c.weights, gp_size(&weights->shape));
  gp_plan_boxes(&c);
  int64_t tasks = gp_plan_parts(call, &c, shape.dims[spatial + 1]);
  if (gp_slab_size(&c) > INT32_MAX / (c.pairs.run ? 2 * GP_PAIR_PRODUCTS : 1))
    return gp_refuse(call, "the window of a convolution is too large");
  return gp_run_product(&c.epilogue, (gp_job){gp_conv_parts, &c, gp_size(&c.grid), tasks});
}
