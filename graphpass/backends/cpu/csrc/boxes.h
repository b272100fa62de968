/* How a convolution is cut into boxes of positions, and blocks of channels, that suit the caches.
 *
 * A transposed convolution is a plain one with a row of results for each phase of its stride. */
#pragma once

#include "epilogue.h"
#include "window.h"

enum { GP_Y, GP_X };

enum {
  GP_FEW_POSITIONS = 8,
  GP_MIN_PAIRED_POSITIONS = GP_LANES == 16 ? 384 : 96, /* fewer do not repay the transform of the weights */
  GP_MIN_BOX_POSITIONS = 240,
  GP_MAX_BOX_POSITIONS = 1536,
  GP_SLAB_FLOATS = 1 << 15, /* these two share the level 2 cache with the weights */
  GP_BLOCK_FLOATS = 1 << 14,
  GP_PASS_DEPTH = 192, /* and these two the level 1 cache: rows of weights, and rows of the slab */
  GP_PASS_SLAB_ROWS = 112,
};

/* One spatial axis. Tap t of position p reads the image at p * stride + t * dilation - pad. */
typedef struct {
  int64_t input, output, positions;
  int64_t taps, stride, dilation, pad;
  int64_t phases, crop; /* position p gives the outputs from p * phases - crop on */
  int64_t planes, halo; /* of the slab */
  int64_t box, boxes;
} gp_conv_axis;

/* See pairs.h. `run` is 0 for a convolution that is computed directly. */
typedef struct {
  int axis;
  int64_t run;         /* how far apart the two of a pair are */
  int64_t plane, span; /* of the transformed slab, and of a row of products */
  int64_t pass_channels;
} gp_pairs;

typedef struct {
  gp_epilogue epilogue;
  const gp_conv *conv;
  const float *image, *weights, *bias;
  gp_conv_axis axes[2];
  int64_t inputs, rows, depth; /* for one group: channels, rows of weights, their length */
  int64_t pitch, plane;        /* of the slab */
  int64_t span;                /* of a row of results, in which rows of the box are `pitch` apart */
  int64_t block_rows, part_rows, pass_depth;
  gp_pairs pairs;
  float least_safe_sum; /* see subnormals.h; 0 if they are not flushed */
  bool has_few; /* too few positions to fill a vector, which then runs along the channels */
  gp_shape grid; /* of the parts of the work: rows, the box on each axis, groups and the batch */
} gp_convolution;

/* Where a task is: an item of the batch, a group, its first row, and a box of positions. */
typedef struct {
  int64_t item, group, row, start[2], size[2];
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

/* An odd number of cache lines, so that rows this far apart do not compete for the same cache sets. */
static int64_t gp_odd_lines(int64_t floats) { return gp_round_up(floats, 16) | 16; }

/* Makes a box whole pairs of runs, which nearly fill whole `tiles` of positions. */
static void gp_fit_pairs(gp_conv_axis *axis, int64_t tile) {
  int64_t unit = 2 * axis->dilation, filled = gp_round_up(axis->box, tile) / unit * unit;
  axis->box = tile > unit && axis->box < axis->positions ? filled : gp_round_up(axis->box, unit);
}

static void gp_plan_boxes(gp_convolution *c) {
  gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  gp_conv_axis *paired = &c->axes[c->pairs.axis = y->taps > 1 ? GP_Y : GP_X];
  bool in_pairs = c->conv->may_pair && y->positions * x->positions >= GP_MIN_PAIRED_POSITIONS &&
                  paired->positions >= 8 * paired->dilation;
  int64_t most = gp_larger(GP_SLAB_FLOATS / (c->inputs * y->planes * x->planes * (1 + in_pairs)), GP_MIN_BOX_POSITIONS);
  most = gp_smaller(most, GP_MAX_BOX_POSITIONS * (c->rows == 1 && y->positions > 1 ? 4 : 1));
  /* Tall enough that the halo above and below is not most of the slab. */
  int64_t widest = most / gp_smaller(y->positions, 2 * y->halo + 1);
  if (y->positions > 1) widest = gp_larger(widest, 2 * GP_STRIP + 32 * x->halo); /* the halo is computed too */
  x->box = gp_smaller(gp_part_size(x->positions, widest, y->positions > 1 ? 1 : GP_STRIP), x->positions);
  y->box = gp_part_size(y->positions, gp_larger(most / x->box, y->halo), 1);
  if (in_pairs) gp_fit_pairs(paired, y->positions == 1 ? 2 * GP_STRIP : 1);
  for (int a = 0; a < 2; a++) c->axes[a].boxes = gp_divide_up(c->axes[a].positions, c->axes[a].box);
  c->pitch = x->box + x->halo;
  if (in_pairs) c->pairs.run = paired->dilation * (paired == y ? c->pitch : 1);

  /* Pairs read and write whole runs, and whole vectors. */
  int64_t area = y->box * c->pitch + (paired == x && in_pairs ? 2 * c->pairs.run : 0), slack = in_pairs ? 2 * GP_LANES : 0;
  c->plane = gp_odd_lines(area + y->halo * c->pitch + slack);
  c->span = gp_odd_lines(area + slack);
  c->pairs.plane = gp_odd_lines((area + y->halo * c->pitch) / 2 + x->halo * (paired == y) + GP_LANES);
  c->pairs.span = gp_odd_lines(area / 2 + 2 * GP_LANES);
}

static int64_t gp_positions_in(const gp_convolution *c, const gp_conv_box *box) {
  return (box->size[GP_Y] - 1) * c->pitch + box->size[GP_X];
}

static gp_conv_box gp_box_at(const gp_convolution *c, int64_t part) {
  int64_t at[GP_MAX_RANK];
  gp_locate(at, &c->grid, part);
  gp_conv_box box = {at[4], at[3], at[0] * c->part_rows};
  for (int a = 0; a < 2; a++) {
    box.start[a] = at[2 - a] * c->axes[a].box;
    box.size[a] = gp_smaller(c->axes[a].box, c->axes[a].positions - box.start[a]);
  }
  return box;
}

/* Returns the number of tasks. Channels are shared out only if there are too few boxes to keep the tasks even. */
static int64_t gp_plan_parts(const gp_call *call, gp_convolution *c, int64_t items) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t groups = c->conv->groups, phases = y->phases * x->phases, unit = phases;
  while (c->conv->is_packed && unit % GP_PANEL) unit += phases;
  int64_t area = y->positions * x->positions, boxes = gp_larger(items, 1) * groups * y->boxes * x->boxes;
  double work = (double)items * groups * c->rows * c->depth * gp_larger(area, 4);
  int64_t tasks = gp_task_count(call, work / GP_TASK_PRODUCTS);
  int64_t shares = boxes % tasks ? gp_divide_up(4 * tasks, boxes) : 1;
  c->pass_depth = gp_part_size(c->depth, gp_smaller(GP_PASS_DEPTH, GP_PASS_SLAB_ROWS * x->taps / x->planes), GP_UNROLL);
  if (c->pairs.run) {
    int64_t taps = c->axes[c->pairs.axis].taps, terms = y->taps * x->taps / taps * (taps / 2);
    int64_t most = gp_smaller(gp_divide_up(GP_PASS_DEPTH, terms), GP_PASS_SLAB_ROWS);
    c->pairs.pass_channels = gp_part_size(c->inputs, most, GP_UNROLL);
  }
  c->part_rows = gp_round_up(gp_divide_up(c->rows, shares), unit);
  c->has_few = c->conv->is_packed && !c->pairs.run && area <= GP_FEW_POSITIONS && y->boxes * x->boxes == 1;
  int64_t most = c->has_few ? c->rows : GP_BLOCK_FLOATS / gp_larger(c->pass_depth, c->span);
  c->block_rows = gp_part_size(c->part_rows, gp_larger(most, c->conv->is_packed ? 2 * GP_PANEL : 1), unit);
  c->grid = (gp_shape){5, {gp_divide_up(c->rows, c->part_rows), x->boxes, y->boxes, groups, items}};
  return tasks;
}
