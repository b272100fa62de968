/* Direct convolution in ONNX's own layout, with vectors along the image and weights broadcast.
 *
 * A task copies the part of the image that a box of results needs into a slab: padded, and with a
 * plane for each phase of the stride. Every tap is then a constant offset into the slab, and the
 * convolution a product. A transposed convolution is a plain one with a result channel for each
 * phase of its stride, interleaved at the end. */
#pragma once

#include "epilogue.h"
#include "tile.h"

enum { GP_Y, GP_X, GP_BOX_POSITIONS = 1536, GP_FEW_POSITIONS = GP_LANES / 2 };

/* One spatial axis. Tap t of position p reads the image at p * stride + t * dilation - pad. */
typedef struct {
  int64_t input, output, positions;
  int64_t taps, stride, dilation, pad;
  int64_t phases, crop; /* position p gives the outputs from p * phases - crop on */
  int64_t planes, halo; /* of the slab */
  int64_t box, boxes;
} gp_conv_axis;

typedef struct {
  gp_epilogue epilogue;
  const gp_conv *conv;
  const float *image, *weights, *bias;
  gp_conv_axis axes[2];
  int64_t inputs, rows, depth; /* for one group: channels, rows of weights, their length */
  int64_t pitch, plane;        /* of the slab */
  int64_t span;                /* of a row of results, in which rows of the box are `pitch` apart */
  int64_t block_rows, task_rows, task_groups;
  int32_t *offsets;
} gp_convolution;

/* Where a task is: an item of the batch, a group, and a box of positions. */
typedef struct {
  int64_t item, group, start[2], size[2];
} gp_conv_box;

static bool gp_measure_axis(gp_conv_axis *axis, const gp_conv *conv, int a, int64_t input) {
  int64_t stride = conv->strides[a], extent = (conv->kernel[a] - 1) * (int64_t)conv->dilations[a] + 1;
  int64_t pads = conv->pads_before[a] + (int64_t)conv->pads_after[a];
  if (conv->is_transposed) {
    int64_t taps = gp_divide_up(conv->kernel[a], stride);
    int64_t output = (input - 1) * stride + extent - pads + conv->output_padding[a];
    *axis = (gp_conv_axis){input, output, gp_divide_up(output + conv->pads_before[a], stride),
                           taps, 1, 1, taps - 1, stride, conv->pads_before[a]};
  } else {
    int64_t output = (input + pads - extent) / stride + 1; /* towards zero, as onnxruntime rounds */
    *axis = (gp_conv_axis){input, output, output, conv->kernel[a], stride, conv->dilations[a],
                           conv->pads_before[a], 1, 0};
  }
  axis->halo = (axis->taps - 1) * axis->dilation / axis->stride;
  axis->planes = gp_smaller(axis->stride, (axis->taps - 1) * axis->dilation + 1);
  return axis->output > 0;
}

static void gp_plan_boxes(gp_convolution *c) {
  gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t planes = c->inputs * y->planes * x->planes;
  int64_t most = gp_larger(GP_CACHED_FLOATS / planes, 4 * GP_TILE_COLUMNS);
  most = gp_smaller(most, GP_BOX_POSITIONS * (c->rows == 1 && y->positions > 1 ? 4 : 1));
  /* Tall enough that the halo above and below is not most of the slab. */
  int64_t widest = most / gp_smaller(y->positions, 2 * y->halo + 1);
  x->box = gp_part_size(x->positions, gp_larger(widest, 2 * GP_TILE_COLUMNS), GP_TILE_COLUMNS);
  x->box = gp_smaller(x->box, x->positions);
  y->box = gp_part_size(y->positions, most / x->box, 1);
  for (int a = 0; a < 2; a++) c->axes[a].boxes = gp_divide_up(c->axes[a].positions, c->axes[a].box);
  c->pitch = x->box + x->halo;
  c->plane = (y->box + y->halo) * c->pitch;
  c->span = gp_round_up(y->box * c->pitch, GP_LANES);
  /* An odd number of cache lines, so that the planes do not compete for the same cache sets. */
  if (c->plane > GP_FEW_POSITIONS) c->plane = (gp_divide_up(c->plane, 16) | 1) * 16;
}

static void gp_list_offsets(gp_convolution *c) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int32_t *next = c->offsets;
  for (int64_t ty = 0; ty < y->taps; ty++)
    for (int64_t tx = 0; tx < x->taps; tx++) {
      /* A transposed convolution's taps run backwards. */
      int32_t dy = (c->conv->is_transposed ? y->taps - 1 - ty : ty) * y->dilation;
      int32_t dx = (c->conv->is_transposed ? x->taps - 1 - tx : tx) * x->dilation;
      int32_t sy = y->stride, sx = x->stride;
      *next++ = (dy % sy * x->planes + dx % sx) * c->plane + dy / sy * c->pitch + dx / sx;
    }
  int64_t taps = y->taps * x->taps;
  int32_t channel = y->planes * x->planes * c->plane;
  for (int64_t k = taps; k < c->depth; k++) c->offsets[k] = c->offsets[k - taps] + channel;
}

/* The first and the end of the `count` indices i for which origin + i * stride is in the image. */
static void gp_inside(const gp_conv_axis *axis, int64_t origin, int64_t count, int64_t range[2]) {
  range[0] = origin < 0 ? gp_smaller(gp_divide_up(-origin, axis->stride), count) : 0;
  range[1] = gp_smaller(gp_divide_up(gp_larger(axis->input - origin, 0), axis->stride), count);
}

/* Copies only what is inside the image. The padding is the same for every group, and is 0. */
static void gp_fill_slab(const gp_convolution *c, const gp_conv_box *box, float *slab) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t area = y->input * x->input, planes = y->planes * x->planes;
  const float *image = c->image + (box->item * c->conv->groups + box->group) * c->inputs * area;
  for (int64_t plane = 0; plane < planes; plane++) {
    int64_t top = box->start[GP_Y] * y->stride + plane / x->planes - y->pad, rows[2];
    int64_t left = box->start[GP_X] * x->stride + plane % x->planes - x->pad, columns[2];
    gp_inside(y, top, y->box + y->halo, rows);
    gp_inside(x, left, c->pitch, columns);
    for (int64_t channel = 0; channel < c->inputs; channel++)
      for (int64_t row = rows[0]; row < rows[1]; row++) {
        float *to = slab + (channel * planes + plane) * c->plane + row * c->pitch + columns[0];
        const float *from = image + channel * area + (top + row * y->stride) * x->input + left;
        gp_copy_floats(to, from + columns[0] * x->stride, x->stride, columns[1] - columns[0]);
      }
  }
}

static bool gp_touches_padding(const gp_convolution *c, const gp_conv_box *box) {
  for (int a = 0; a < 2; a++) {
    const gp_conv_axis *axis = &c->axes[a];
    int64_t first = box->start[a] * axis->stride - axis->pad;
    if (first < 0 || first + (axis->box + axis->halo) * axis->stride > axis->input) return true;
  }
  return false;
}

/* Adds `rows` rows of results, from `row` on, to what `block` holds. */
static void gp_convolve(const gp_convolution *c, const gp_conv_box *box, const float *slab,
                        int64_t row, int64_t rows, int64_t positions, float *block) {
  bool is_packed = c->conv->is_packed;
  int64_t panel = is_packed ? GP_PANEL : 1;
  const float *weights = c->weights + (box->group * gp_round_up(c->rows, panel) + row) * c->depth;
  gp_product p = {.left_stride = panel, .right = slab, .offsets = c->offsets, .depth = c->depth};
  p.result_stride = c->span, p.accumulates = c->bias != NULL;
  int64_t strips = gp_divide_up(positions, GP_TILE_COLUMNS) * (GP_PANEL / GP_TILE_ROWS);
  p.prefetch_step = gp_divide_up(GP_PANEL * sizeof(float), strips);
  for (int64_t column = 0, width, strip = 0; column < positions; column += width * GP_LANES, strip++) {
    width = gp_next_width(is_packed ? GP_TILE_ROWS : 1, positions - column);
    for (int64_t r = 0, height; r < rows; r += height) {
      height = is_packed ? gp_next_height(rows - r) : 1;
      int64_t lane = is_packed ? r % GP_PANEL : 0;
      int64_t share = strip * (GP_PANEL / GP_TILE_ROWS) + lane / GP_TILE_ROWS;
      p.left = weights + (r - lane) * c->depth + lane;
      p.prefetch = (const char *)(p.left + c->block_rows * c->depth) + share * c->depth * p.prefetch_step;
      p.result = block + r * c->span;
      gp_tiles[1][height][width](&p, 0, column);
    }
  }
}

/* The same for too few positions to fill a vector: the vectors run along the channels instead. */
static void gp_convolve_few(const gp_convolution *c, const gp_conv_box *box, const float *slab,
                            int64_t row, int64_t rows, int64_t positions, float *block, float *spare) {
  float *turned = spare, *windows = spare + GP_FEW_POSITIONS * c->block_rows;
  for (int64_t i = 0; i < positions; i++)
    for (int64_t k = 0; k < c->depth; k++) windows[i * c->depth + k] = slab[c->offsets[k] + i];
  const float *weights = c->weights + (box->group * gp_round_up(c->rows, GP_PANEL) + row) * c->depth;
  gp_product p = {windows, c->depth, weights, c->depth * GP_PANEL, NULL, c->depth, turned, c->block_rows};
  p.prefetch = (const char *)weights;
  gp_multiply(&p, positions, rows);
  for (int64_t i = 0; i < positions; i++)
    for (int64_t r = 0; r < rows; r++) {
      float *sum = &block[r * c->span + i];
      *sum = turned[i * c->block_rows + r] + (c->bias ? *sum : 0);
    }
}

/* Makes `tile` a view of the channels that the phases in `block` add up to. */
static void gp_interleave(const gp_convolution *c, const gp_conv_box *box, const float *block,
                          int64_t rows, float *woven, int64_t strides[3]) {
  int64_t py = c->axes[GP_Y].phases, px = c->axes[GP_X].phases;
  strides[1] = box->size[GP_X] * px, strides[2] = box->size[GP_Y] * py * strides[1];
  for (int64_t r = 0; r < rows; r++) {
    float *to = woven + r / (py * px) * strides[2] + r / px % py * strides[1] + r % px;
    for (int64_t y = 0; y < box->size[GP_Y]; y++)
      gp_copy((char *)(to + y * py * strides[1]), px * sizeof(float),
              (const char *)(block + r * c->span + y * c->pitch), sizeof(float), box->size[GP_X],
              sizeof(float));
  }
}

static void gp_finish_box(const gp_convolution *c, const gp_conv_box *box, int64_t row, int64_t rows,
                          float *block, float *spare) {
  int64_t phases = c->axes[GP_Y].phases * c->axes[GP_X].phases;
  int64_t strides[3] = {1, c->pitch, c->span}, start[GP_MAX_RANK];
  if (phases > 1) gp_interleave(c, box, block, rows, spare, strides);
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

static void gp_conv_task(void *argument, size_t task) {
  gp_convolution *c = argument;
  gp_shape grid = {5, {gp_divide_up(c->rows, c->task_rows), c->axes[GP_X].boxes, c->axes[GP_Y].boxes,
                       gp_divide_up(c->conv->groups, c->task_groups), INT64_MAX}};
  int64_t at[GP_MAX_RANK];
  gp_locate(at, &grid, task);
  gp_conv_box box = {at[4], at[3] * c->task_groups};
  for (int a = 0; a < 2; a++) {
    box.start[a] = at[2 - a] * c->axes[a].box;
    box.size[a] = gp_smaller(c->axes[a].box, c->axes[a].positions - box.start[a]);
  }
  int64_t positions = (box.size[GP_Y] - 1) * c->pitch + box.size[GP_X];
  int64_t phases = c->axes[GP_Y].phases * c->axes[GP_X].phases;
  bool has_few = c->conv->is_packed && positions <= GP_FEW_POSITIONS;

  int64_t filled = c->inputs * c->axes[GP_Y].planes * c->axes[GP_X].planes * c->plane;
  int64_t slab_size = gp_round_up(filled + GP_LANES, 16), block_size = c->block_rows * c->span;
  int64_t spare_size = (phases > 1) * block_size + has_few * GP_FEW_POSITIONS * (c->block_rows + c->depth);
  float *slab = gp_scratch(&c->epilogue, slab_size + block_size + spare_size);
  if (!slab) return;
  float *block = slab + slab_size, *spare = block + block_size;
  /* Lanes beyond the box are computed too, and must not meet slow subnormal leftovers. */
  bool is_ragged = positions % GP_LANES || gp_touches_padding(c, &box);
  if (is_ragged) memset(slab, 0, slab_size * sizeof(float));

  int64_t last_group = gp_smaller(box.group + c->task_groups, c->conv->groups);
  int64_t last_row = gp_smaller((at[0] + 1) * c->task_rows, c->rows);
  for (; box.group < last_group; box.group++) {
    gp_fill_slab(c, &box, slab);
    for (int64_t row = at[0] * c->task_rows, rows; row < last_row; row += rows) {
      rows = gp_smaller(c->block_rows, last_row - row);
      for (int64_t r = 0; c->bias && r < rows; r++) {
        int64_t channel = box.group * c->rows + row + r;
        gp_f32 bias = gp_splat(c->bias[phases > 1 ? channel / phases : channel]);
        for (int64_t i = 0; i < positions; i += GP_LANES) gp_write(block + r * c->span + i, bias);
      }
      if (has_few) gp_convolve_few(c, &box, slab, row, rows, positions, block, spare);
      else gp_convolve(c, &box, slab, row, rows, positions, block);
      gp_finish_box(c, &box, row, rows, block, spare);
    }
  }
  free(slab);
}

/* Returns the number of tasks. Channels are shared out only if there are too few boxes. */
static int64_t gp_plan_tasks(const gp_call *call, gp_convolution *c, int64_t items) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t groups = c->conv->groups, phases = y->phases * x->phases, unit = phases;
  while (c->conv->is_packed && unit % GP_PANEL) unit += phases;
  int64_t area = y->positions * x->positions, boxes = items * y->boxes * x->boxes;
  int64_t most = area > GP_FEW_POSITIONS ? GP_CACHED_FLOATS / gp_larger(c->depth, 2 * c->span) : c->rows;
  double work = (double)items * groups * c->rows * c->depth * gp_larger(area, GP_TILE_ROWS);
  int64_t shares = gp_divide_up(gp_task_count(call, work / GP_TASK_PRODUCTS), boxes);
  c->task_groups = gp_divide_up(groups, shares);
  c->task_rows = gp_round_up(gp_divide_up(c->rows, gp_divide_up(shares, groups)), unit);
  c->block_rows = gp_part_size(c->task_rows, most, unit);
  return boxes * gp_divide_up(groups, c->task_groups) * gp_divide_up(c->rows, c->task_rows);
}

OrtStatus *GP_EXTERN(gp_run_conv)(gp_call *call) {
  const gp_conv *conv = &call->kernel->conv;
  const gp_view *image = gp_operand_of_product(call, 0), *weights = gp_operand_of_product(call, 1);
  const gp_view *bias = call->kernel->operands.count > 2 ? gp_operand_of_product(call, 2) : NULL;
  gp_convolution c = {.conv = conv, .image = (float *)image->data, .weights = (float *)weights->data};
  c.bias = bias ? (float *)bias->data : NULL;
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

  gp_plan_boxes(&c);
  if (c.inputs * y->planes * x->planes * c.plane > INT32_MAX)
    return gp_refuse(call, "the window of a convolution is too large");
  int64_t items = shape.dims[spatial + 1], tasks = items ? gp_plan_tasks(call, &c, items) : 0;
  if (!(c.offsets = malloc(c.depth * sizeof(int32_t)))) return gp_refuse(call, "out of memory");
  gp_list_offsets(&c);
  OrtStatus *status = gp_run_product(call, &c.epilogue, &shape, gp_conv_task, tasks, &c);
  free(c.offsets);
  return status;
}
