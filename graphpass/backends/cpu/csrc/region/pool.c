/* Pools take the largest element or the mean of a window, or the mean of a whole item. */
#include <float.h>

#include "region/taps.h"

enum { GP_POOL_VECTORS = 4 };

/* A box is the pixels that go into one of the result. */
typedef struct {
  const float *corner;
  int64_t height, width, down, across;
  float start, divisor;
} gp_box;

GP_INLINE void gp_pool_vectors(const gp_box *box, int64_t channel, float *to, bool is_max,
                               int vectors) {
  gp_f32 totals[GP_POOL_VECTORS];
  GP_UNROLLED(v, vectors) totals[v] = gp_splat(box->start);
  for (int64_t y = 0; y < box->height; y++) {
    /* A sum for each row keeps the rounding of a large box small. */
    gp_f32 sums[GP_POOL_VECTORS] = {0};
    const float *from = box->corner + y * box->down + channel;
    for (int64_t x = 0; x < box->width; x++, from += box->across)
      GP_UNROLLED(v, vectors) {
        if (is_max) totals[v] = gp_larger_of(totals[v], gp_read(from + v * GP_LANES));
        else sums[v] += gp_read(from + v * GP_LANES);
      }
    if (!is_max)
      GP_UNROLLED(v, vectors) totals[v] += sums[v];
  }
  GP_UNROLLED(v, vectors)
    gp_write(to + channel + v * GP_LANES, is_max ? totals[v] : totals[v] / box->divisor);
}

GP_INLINE void gp_pool_box(const gp_box *box, gp_range channels, float *to, bool is_max) {
  int64_t c = channels.first;
  for (; c + (GP_POOL_VECTORS - 1) * GP_LANES < channels.end; c += GP_POOL_VECTORS * GP_LANES)
    gp_pool_vectors(box, c, to, is_max, GP_POOL_VECTORS);
  for (; c < channels.end; c += GP_LANES) gp_pool_vectors(box, c, to, is_max, 1);
}

/* Returns how many taps along one axis count towards a mean. */
static int64_t gp_counted_taps(const gp_step *step, int axis, int64_t position, gp_range inside) {
  const gp_window *window = &step->stage->window;
  if (step->stage->divisor == GP_IMAGE_ONLY) return gp_length(inside);
  if (step->stage->divisor == GP_WHOLE_WINDOW) return window->size[axis];
  const int64_t end = gp_source(step)->size[axis] + window->pads_after[axis];
  return gp_smaller(window->size[axis], end - gp_origin(step, axis, position));
}

/* onnxruntime starts a maximum from the lowest finite number if the stride is large, or if one
 * window is the whole image. */
static float gp_least_maximum(const gp_step *step) {
  const gp_window *window = &step->stage->window;
  bool is_global = true;
  for (int axis = GP_Y; axis <= GP_X; axis++)
    is_global &= window->size[axis] == gp_source(step)->size[axis] && window->strides[axis] == 1 &&
                 step->image.size[axis] == 1;
  return is_global || window->strides[GP_X] > 2 ? -FLT_MAX : -INFINITY;
}

static void gp_compute_pool(const gp_piece *piece) {
  const gp_step *step = piece->step;
  const bool is_max = step->stage->kind == GP_MAX_POOL;
  const float least = gp_least_maximum(step);
  gp_trace("region/pool");
  gp_box box = {.across = piece->source.pitch,
                .down = piece->source.size[GP_X] * piece->source.pitch};
  for (int64_t row = piece->rows.first; row < piece->rows.end; row++) {
    const gp_window_row top = gp_window_row_at(step, row);
    const int64_t counted = gp_counted_taps(step, GP_Y, row % piece->result.size[GP_Y], top.taps);
    box.height = gp_length(top.taps);
    for (int64_t x = 0; x < piece->result.size[GP_X]; x++) {
      const int64_t left = gp_origin(step, GP_X, x);
      const gp_range inside = gp_taps_inside(step, GP_X, left);
      float *to = gp_pixel(&piece->result, row, x);
      box.corner = gp_pixel(&piece->source, top.row + top.taps.first, left + inside.first);
      box.width = gp_length(inside);
      if (is_max) {
        /* onnxruntime pads each row with the lowest finite number. */
        box.start = box.width < step->stage->window.size[GP_X] ? -FLT_MAX : least;
        gp_pool_box(&box, piece->channels, to, true);
      } else {
        box.divisor = counted * gp_counted_taps(step, GP_X, x, inside);
        gp_pool_box(&box, piece->channels, to, false);
      }
    }
  }
}

const char *GP_EXTERN(gp_measure_pool)(gp_step *step, const gp_call *call) {
  step->compute = gp_compute_pool;
  const gp_image *source = gp_source(step);
  if (source->items && !gp_area(source)) return "the input of a pool is empty";
  if (gp_measure_window(step) < 0) return "the input of a pool is smaller than its window";
  step->cost += 2 * gp_taps(&step->stage->window);
  step->splits_channels = step->is_channelwise = true;
  return NULL;
}

static void gp_compute_global_average(const gp_piece *piece) {
  gp_trace("region/global-average");
  const gp_image *source = &piece->source;
  /* The mean of nothing is 0 in onnxruntime. */
  gp_box box = {.height = 1, .width = source->size[GP_X], .across = source->pitch, .divisor = 1};
  const float area = gp_larger(gp_area(source), 1);
  const gp_range channels = piece->channels;
  /* A row at a time, the source is read in the order of its memory. */
  for (int64_t item = piece->rows.first; item < piece->rows.end; item++) {
    float *to = gp_pixel(&piece->result, item, 0), *sums = piece->scratch;
    for (int64_t c = channels.first; c < channels.end; c += GP_LANES) gp_write(to + c, gp_splat(0));
    for (int64_t y = 0; y < source->size[GP_Y]; y++) {
      box.corner = gp_pixel(source, item * source->size[GP_Y] + y, 0);
      gp_pool_box(&box, channels, sums, false);
      for (int64_t c = channels.first; c < channels.end; c += GP_LANES)
        gp_write(to + c, gp_read(to + c) + gp_read(sums + c));
    }
    for (int64_t c = channels.first; c < channels.end; c += GP_LANES)
      gp_write(to + c, gp_read(to + c) / area);
  }
}

const char *GP_EXTERN(gp_measure_global_average)(gp_step *step, const gp_call *call) {
  step->compute = gp_compute_global_average;
  step->image.size[GP_Y] = step->image.size[GP_X] = 1;
  step->cost = GP_MOVE_COST / 2 * gp_area(gp_source(step));
  step->scratch_floats = gp_round_up(step->image.channels, GP_PANEL);
  step->splits_channels = true;
  return NULL;
}
