/* These functions find the part of its source that the window of a step reads. */
#pragma once

#include "region/step.h"

static int64_t gp_origin(const gp_step *step, int axis, int64_t position) {
  return position * step->stage->window.strides[axis] - step->pads[axis];
}

/* Returns the taps that fall inside the source, for a window that starts at `origin`. */
GP_INLINE gp_range gp_taps_inside(const gp_step *step, int axis, int64_t origin) {
  const gp_window *window = &step->stage->window;
  int64_t first = gp_larger(-origin, 0), end = gp_larger(gp_source(step)->size[axis] - origin, 0);
  if (window->dilations[axis] > 1) { /* a division is slow */
    first = gp_divide_up(first, window->dilations[axis]);
    end = gp_divide_up(end, window->dilations[axis]);
  }
  return (gp_range){gp_smaller(first, window->size[axis]), gp_smaller(end, window->size[axis])};
}

/* The windows of one row of a result start in this row of the source, which may be outside its
 * item. */
typedef struct {
  int64_t row;
  gp_range taps;
} gp_window_row;

static gp_window_row gp_window_row_at(const gp_step *step, int64_t row) {
  const int64_t height = step->image.size[GP_Y], origin = gp_origin(step, GP_Y, row % height);
  return (gp_window_row){.row = row / height * gp_source(step)->size[GP_Y] + origin,
                         .taps = gp_taps_inside(step, GP_Y, origin)};
}

/* Returns a row of the source. One outside the item becomes its first row, or the end of it. */
static int64_t gp_row_in_item(const gp_step *step, int64_t item, int64_t y) {
  const int64_t height = gp_source(step)->size[GP_Y];
  return item * height + gp_smaller(gp_larger(y, 0), height);
}

static gp_range gp_rows_under_windows(const gp_step *step, gp_range rows) {
  const int64_t height = step->image.size[GP_Y], last = rows.end - 1;
  const int64_t top = gp_origin(step, GP_Y, rows.first % height);
  const int64_t end = gp_origin(step, GP_Y, last % height) + gp_extent(&step->stage->window, GP_Y);
  return (gp_range){gp_row_in_item(step, rows.first / height, top),
                    gp_row_in_item(step, last / height, end)};
}

/* Sets the size and the pads. Returns the smaller size, which may be negative. */
static int64_t gp_measure_window(gp_step *step) {
  int64_t *size = step->image.size;
  for (int axis = GP_Y; axis <= GP_X; axis++)
    size[axis] = gp_count_positions(&step->stage->window, axis, gp_source(step)->size[axis],
                                    &step->pads[axis]);
  step->rows_read = gp_rows_under_windows;
  return gp_smaller(size[GP_Y], size[GP_X]);
}
