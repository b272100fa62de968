/* Shapes and strided views, with ONNX's rules for broadcasting, Split and Concat. */
#pragma once

#include "kernel.h"

/* Axes are numbered from the last, which is how broadcasting aligns them. */
typedef struct {
  int rank;
  int64_t dims[GP_MAX_RANK];
} gp_shape;

typedef struct {
  char *data;
  int item_bytes;
  gp_shape shape;
  int64_t strides[GP_MAX_RANK]; /* in bytes */
} gp_view;

static int64_t gp_smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t gp_larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t gp_divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static int64_t gp_round_up(int64_t a, int64_t b) { return gp_divide_up(a, b) * b; }

enum { GP_LINE_BYTES = 64, GP_LINE_FLOATS = GP_LINE_BYTES / sizeof(float) };

/* Rounds up to an odd number of cache lines, so that rows this far apart do not compete for the
 * same cache sets. */
static int64_t gp_odd_lines(int64_t floats) {
  return gp_round_up(floats, GP_LINE_FLOATS) | GP_LINE_FLOATS;
}

/* Returns the size of equal parts of `total`, a multiple of `unit` and no more than about `most`.
 */
static int64_t gp_part_size(int64_t total, int64_t most, int64_t unit) {
  return gp_round_up(gp_divide_up(total, gp_divide_up(total, gp_larger(most, 1))), unit);
}

static int64_t gp_size(const gp_shape *shape) {
  int64_t size = 1;
  for (int axis = 0; axis < shape->rank; axis++) size *= shape->dims[axis];
  return size;
}

static int64_t gp_bytes(const gp_view *view) { return gp_size(&view->shape) * view->item_bytes; }

/* Returns an ONNX axis in the numbering used here, or -1 if the shape lacks it. */
static int gp_axis(const gp_shape *shape, int axis) {
  if (axis < -shape->rank || axis >= shape->rank) return -1;
  return axis < 0 ? -1 - axis : shape->rank - 1 - axis;
}

static bool gp_equal_apart_from(const gp_shape *a, const gp_shape *b, int ignored_axis) {
  if (a->rank != b->rank) return false;
  for (int axis = 0; axis < a->rank; axis++)
    if (axis != ignored_axis && a->dims[axis] != b->dims[axis]) return false;
  return true;
}

static bool gp_same_shape(const gp_shape *a, const gp_shape *b) {
  return gp_equal_apart_from(a, b, -1);
}

/* Finds the index of the element that comes `position` elements after the first. */
static void gp_locate(int64_t *index, const gp_shape *shape, int64_t position) {
  for (int axis = 0; axis < shape->rank; axis++) {
    index[axis] = position ? position % shape->dims[axis] : 0;
    position = position ? position / shape->dims[axis] : 0;
  }
}

static bool gp_broadcast_into(gp_shape *shape, const gp_shape *other) {
  for (int axis = 0; axis < other->rank; axis++) {
    int64_t dim = other->dims[axis];
    if (axis >= shape->rank || shape->dims[axis] == 1) shape->dims[axis] = dim;
    else if (dim != 1 && dim != shape->dims[axis]) return false;
  }
  if (other->rank > shape->rank) shape->rank = other->rank;
  return true;
}

/* Returns the stride once the view is broadcast to a larger shape. */
static int64_t gp_stride(const gp_view *view, int axis) {
  return axis < view->shape.rank && view->shape.dims[axis] != 1 ? view->strides[axis] : 0;
}

static void gp_make_contiguous(gp_view *view) {
  int64_t stride = view->item_bytes;
  for (int axis = 0; axis < view->shape.rank; axis++) {
    view->strides[axis] = stride;
    stride *= view->shape.dims[axis];
  }
}

static void gp_slice_view(gp_view *view, int axis, int64_t start, int64_t length) {
  view->data += start * view->strides[axis];
  view->shape.dims[axis] = length;
}

/* Slices an expanded view to the load's piece. Returns false where Split would refuse. */
static bool gp_take_piece(gp_view *view, const gp_load *load) {
  int axis = gp_axis(&view->shape, load->axis), count = load->sizes.count;
  if (axis < 0) return false;
  int64_t whole = view->shape.dims[axis], start = 0, length;
  if (load->split_mode == GP_GIVEN) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
      if (i == load->index) start = total;
      total += load->sizes.items[i];
    }
    if (total != whole) return false;
    length = load->sizes.items[load->index];
  } else {
    length = (whole + count - 1) / count;
    int64_t last = whole - length * (count - 1);
    if (load->split_mode == GP_EQUAL ? last != length : last < 0) return false;
    start = length * load->index;
    if (load->index == count - 1) length = last;
  }
  gp_slice_view(view, axis, start, length);
  return true;
}

static bool gp_add_axes(gp_view *view, int count) {
  view->shape.rank += count;
  if (view->shape.rank > GP_MAX_RANK) return false;
  for (int axis = view->shape.rank - 1; axis >= 0; axis--) {
    view->shape.dims[axis] = axis < count ? 1 : view->shape.dims[axis - count];
    view->strides[axis] = axis < count ? 0 : view->strides[axis - count];
  }
  return true;
}

/* ONNX's Transpose. An empty order changes nothing. */
static bool gp_transpose(gp_view *view, gp_indices order) {
  gp_view source = *view;
  int rank = view->shape.rank;
  for (int i = 0; i < order.count && order.count == rank; i++) {
    view->shape.dims[rank - 1 - i] = source.shape.dims[rank - 1 - order.items[i]];
    view->strides[rank - 1 - i] = source.strides[rank - 1 - order.items[i]];
  }
  return order.count == 0 || order.count == rank;
}

/* Finds the view that a load reads. Returns false where the group's body would refuse the shapes.
 */
static bool gp_resolve_load(gp_view *view, const gp_load *load, const gp_view *inputs) {
  const gp_view *input = &inputs[load->input];
  *view = *input;
  if (load->added_axes) return gp_add_axes(view, load->added_axes);
  if (load->split_mode == GP_WHOLE) return true;
  for (int i = 0; i < load->source.count; i++)
    if (!gp_broadcast_into(&view->shape, &inputs[load->source.items[i]].shape)) return false;
  for (int axis = 0; axis < view->shape.rank; axis++) view->strides[axis] = gp_stride(input, axis);
  return gp_take_piece(view, load);
}

/* Like onnxruntime, lets a part that adds nothing have any sizes. */
static bool gp_concatenate(gp_shape *whole, const gp_view *parts, int count, int axis) {
  int model = 0;
  while (model < count && gp_size(&parts[model].shape) == 0) model++;
  *whole = parts[model < count ? model : 0].shape;
  whole->dims[axis] = 0;
  for (int i = 0; i < count; i++) {
    const gp_shape *part = &parts[i].shape;
    if (part->rank != whole->rank) return false;
    bool adds_nothing = part->dims[axis] == 0 || model == count;
    if (!adds_nothing && !gp_equal_apart_from(part, whole, axis)) return false;
    whole->dims[axis] += part->dims[axis];
  }
  return true;
}
