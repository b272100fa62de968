/* The plan cuts a convolution into boxes of positions, blocks of filters and slices of depth, which
 * suit the caches. conv.c explains these words. */
#pragma once

#include "conv/conv.h"
#include "conv/microkernel.h"
#include "loops/epilogue.h"
#include "product/product.h"

enum {
  GP_TINY_POSITIONS = 8,
  GP_MIN_BOX_POSITIONS = 240,
  GP_MAX_BOX_POSITIONS = 1536,
  /* A slab and a block share the level 2 cache with the weights. */
  GP_SLAB_FLOATS = 1 << 15,
  GP_BLOCK_FLOATS = 1 << 14,
  /* A slice of the weights, and the rows of the slab that it meets, share the level 1 cache. */
  GP_SLICE_DEPTH = 192,
  GP_SLICE_SLAB_ROWS = 112,
};

/* This is the window along one axis. That of a transposed convolution has become a plain one. */
typedef struct {
  int64_t input, output, positions;
  int64_t taps, stride, dilation, pad;
  int64_t phases, crop; /* position p gives the outputs from p * phases - crop on */
  int64_t planes, halo; /* of the slab */
  int64_t box, boxes;
} gp_conv_axis;

/* See winograd.h. `run` is 0 for a convolution that is computed directly. */
typedef struct {
  int axis;
  int64_t run;         /* how far apart the two outputs of a pair are */
  int64_t plane, span; /* of the transformed slab, and of one filter's products */
  int64_t slice_channels;
} gp_winograd_plan;

typedef struct {
  gp_epilogue epilogue;
  const gp_conv_parameters *conv;
  const float *image, *weights, *bias;
  gp_conv_axis axes[2];
  /* One group has these words of channels, and these filters of so many words. */
  int64_t inputs, filters, depth;
  int64_t pitch, plane; /* of the slab */
  int64_t span; /* of one filter's results, in which the rows of the box are `pitch` apart */
  int64_t block_filters, part_filters, slice_depth;
  gp_winograd_plan winograd;
  gp_packing packing;   /* of each tap */
  float least_safe_sum; /* see subnormals.h; 0 if they are not flushed */
  bool is_tiny;         /* too few positions to fill a vector, which then runs along the filters */
  gp_shape grid;        /* of the parts: filters, the box on each axis, groups and the batch */
} gp_conv_plan;

/* A part of the work is a box of positions, in one item and one group, from one filter on. */
typedef struct {
  int64_t item, group, filter, start[2], size[2];
} gp_conv_box;

static gp_conv_axis gp_measure_axis(const gp_conv_parameters *conv, int a, int64_t input) {
  const gp_window *window = &conv->window;
  gp_conv_axis axis = {.input = input, .stride = 1, .dilation = 1, .phases = 1};
  if (conv->is_transposed) {
    axis.phases = window->strides[a];
    axis.crop = window->pads_before[a];
    axis.output = gp_transposed_size(window, a, input);
    axis.positions = gp_divide_up(axis.output + axis.crop, axis.phases);
    axis.taps = gp_divide_up(window->size[a], axis.phases);
    axis.pad = axis.taps - 1;
  } else {
    axis.output = axis.positions = gp_count_positions(window, a, input, &axis.pad);
    axis.taps = window->size[a];
    axis.stride = window->strides[a];
    axis.dilation = window->dilations[a];
  }
  axis.halo = (axis.taps - 1) * axis.dilation / axis.stride;
  axis.planes = gp_smaller(axis.stride, (axis.taps - 1) * axis.dilation + 1);
  return axis;
}

static int64_t gp_tap_count(const gp_conv_plan *c) {
  return c->axes[GP_Y].taps * c->axes[GP_X].taps;
}

/* Turns the shape of an image with `packed` channels to a word into that of the result. Returns why
 * it cannot be, or NULL. */
static const char *gp_measure_conv(gp_conv_plan *c, gp_shape *shape, int packed) {
  const gp_conv_parameters *conv = c->conv;
  const int spatial = conv->spatial_axes;
  if (shape->rank != spatial + 2 || shape->dims[spatial] != conv->in_channels)
    return "the input of a convolution has the wrong rank or number of channels";
  gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  *x = gp_measure_axis(conv, GP_X, shape->dims[0]);
  *y = gp_measure_axis(conv, GP_Y, spatial == 2 ? shape->dims[1] : 1);
  if (x->output <= 0 || y->output <= 0)
    return "the input of a convolution is smaller than its window";
  shape->dims[spatial - 1] = y->output;
  shape->dims[0] = x->output;
  shape->dims[spatial] = conv->out_channels;
  c->inputs = gp_divide_up(conv->in_channels / conv->groups, packed);
  c->filters = conv->out_channels / conv->groups * y->phases * x->phases;
  c->depth = c->inputs * gp_tap_count(c);
  return NULL;
}

/* Returns about how many positions a box should have, so that its slab stays in the cache. */
static int64_t gp_box_positions(const gp_conv_plan *c, bool by_winograd) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t floats_per_position = c->inputs * y->planes * x->planes;
  if (by_winograd) floats_per_position *= 2; /* its transform has four planes of half the size */
  /* A depthwise filter does little for each position, so it takes more of them to repay a box. */
  bool is_depthwise_image = c->filters == 1 && y->positions > 1;
  int64_t most = is_depthwise_image ? 4 * GP_MAX_BOX_POSITIONS : GP_MAX_BOX_POSITIONS;
  return gp_smaller(gp_larger(GP_SLAB_FLOATS / floats_per_position, GP_MIN_BOX_POSITIONS), most);
}

static void gp_shape_box(gp_conv_axis *y, gp_conv_axis *x, int64_t positions) {
  /* A box is tall enough that the halo above and below is not most of the slab. */
  int64_t least_height = gp_smaller(y->positions, 2 * y->halo + 1);
  int64_t widest = positions / least_height, unit = GP_CONV_STRIP;
  if (y->positions > 1) {
    /* Strips run on from row to row, through the halo, which so has to be a small share of a row.
     */
    widest = gp_larger(widest, 2 * GP_CONV_STRIP + 32 * x->halo);
    unit = 1;
  }
  x->box = gp_smaller(gp_part_size(x->positions, widest, unit), x->positions);
  y->box = gp_part_size(y->positions, gp_larger(positions / x->box, y->halo), 1);
}

/* Makes a box whole pairs of runs, which nearly fill a multiple of `tile` positions. */
static void gp_fit_pairs(gp_conv_axis *axis, int64_t tile) {
  int64_t unit = 2 * axis->dilation, filled = gp_round_up(axis->box, tile) / unit * unit;
  axis->box = tile > unit && axis->box < axis->positions ? filled : gp_round_up(axis->box, unit);
}

static void gp_plan_strides(gp_conv_plan *c) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t area = y->box * c->pitch, halo_rows = y->halo * c->pitch, slack = 0;
  if (c->winograd.run) {
    /* Its transforms read and write whole pairs of runs, and whole pairs of vectors. */
    if (c->winograd.axis == GP_X) area += 2 * c->winograd.run;
    slack = 2 * GP_LANES;
    int64_t halo_columns = c->winograd.axis == GP_Y ? x->halo : 0;
    c->winograd.plane = gp_odd_lines((area + halo_rows) / 2 + halo_columns + GP_LANES);
    c->winograd.span = gp_odd_lines(area / 2 + slack);
  }
  c->plane = gp_odd_lines(area + halo_rows + slack);
  c->span = gp_odd_lines(area + slack);
}

static void gp_plan_boxes(gp_conv_plan *c) {
  gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  c->winograd.axis = y->taps > 1 ? GP_Y : GP_X;
  gp_conv_axis *paired = &c->axes[c->winograd.axis];
  bool by_winograd = GP_LANES <= c->conv->winograd_lanes &&
                     y->positions * x->positions >= GP_MIN_WINOGRAD_POSITIONS &&
                     paired->positions >= 8 * paired->dilation;
  gp_shape_box(y, x, gp_box_positions(c, by_winograd));
  if (by_winograd) gp_fit_pairs(paired, y->positions == 1 ? 2 * GP_CONV_STRIP : 1);
  y->boxes = gp_divide_up(y->positions, y->box);
  x->boxes = gp_divide_up(x->positions, x->box);
  c->pitch = x->box + x->halo;
  if (by_winograd) c->winograd.run = paired == y ? y->dilation * c->pitch : x->dilation;
  gp_plan_strides(c);
}

static int64_t gp_positions_in(const gp_conv_plan *c, const gp_conv_box *box) {
  return (box->size[GP_Y] - 1) * c->pitch + box->size[GP_X];
}

static gp_conv_box gp_box_at(const gp_conv_plan *c, int64_t part) {
  int64_t at[GP_MAX_RANK];
  gp_locate(at, &c->grid, part);
  gp_conv_box box = {.item = at[4], .group = at[3], .filter = at[0] * c->part_filters};
  for (int a = 0; a < 2; a++) {
    box.start[a] = at[2 - a] * c->axes[a].box;
    box.size[a] = gp_smaller(c->axes[a].box, c->axes[a].positions - box.start[a]);
  }
  return box;
}

static void gp_plan_slices(gp_conv_plan *c) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  int64_t deepest = gp_smaller(GP_SLICE_DEPTH, GP_SLICE_SLAB_ROWS * x->taps / x->planes);
  c->slice_depth = gp_part_size(c->depth, deepest, GP_UNROLL);
  if (c->winograd.run) {
    int64_t taps = c->axes[c->winograd.axis].taps, terms = y->taps * x->taps / taps * (taps / 2);
    int64_t channels = gp_smaller(gp_divide_up(GP_SLICE_DEPTH, terms), GP_SLICE_SLAB_ROWS);
    c->winograd.slice_channels = gp_part_size(c->inputs, channels, GP_UNROLL);
  }
}

/* Returns the number of tasks. Filters are shared out only if there are too few boxes to keep the
 * tasks even. */
static int64_t gp_plan_parts(const gp_call *call, gp_conv_plan *c, int64_t items, int tile) {
  const gp_conv_axis *y = &c->axes[GP_Y], *x = &c->axes[GP_X];
  /* Filters go in whole output channels, and in multiples of `tile`. */
  int64_t groups = c->conv->groups, phases = y->phases * x->phases, unit = phases;
  while (unit % tile) unit += phases;
  int64_t area = y->positions * x->positions,
          boxes = gp_larger(items, 1) * groups * y->boxes * x->boxes;
  double products = (double)items * groups * c->filters * c->depth * gp_larger(area, 4);
  int64_t tasks = gp_task_count(call, products / GP_TASK_PRODUCTS);
  int64_t shares = boxes % tasks ? gp_divide_up(4 * tasks, boxes) : 1;
  c->part_filters = gp_round_up(gp_divide_up(c->filters, shares), unit);
  c->is_tiny = c->conv->in_panels && !c->winograd.run && area <= GP_TINY_POSITIONS &&
               y->boxes * x->boxes == 1;
  int64_t most = c->is_tiny ? c->filters : GP_BLOCK_FLOATS / gp_larger(c->slice_depth, c->span);
  c->block_filters =
      gp_part_size(c->part_filters, gp_larger(most, tile > 1 ? 2 * GP_PANEL : 1), unit);
  c->grid = (gp_shape){
      .rank = 5,
      .dims = {gp_divide_up(c->filters, c->part_filters), x->boxes, y->boxes, groups, items},
  };
  return tasks;
}
