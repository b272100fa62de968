/* These are the convolutions that are matrix products: dense, grouped and transposed ones. */
#include "region/winograd.h"

static void gp_compute_dense(const gp_piece *piece) {
  gp_trace("region/direct");
  gp_convolve_pixels(piece, gp_pixels_of(&piece->result, piece->rows));
}

const char *GP_EXTERN(gp_measure_dense)(gp_step *step, const gp_call *call) {
  step->compute = gp_compute_dense;
  const gp_stage *stage = step->stage;
  gp_measure_window(step);
  step->packing = gp_packing_for(stage->product, call->state, gp_group_channels(step));
  const char *problem =
      gp_measure_layer(step, call, stage->groups, gp_lines(step), stage->channels / stage->groups);
  if (problem) return problem;
  step->splits_channels = stage->groups == 1;
  step->scratch_floats = gp_plan_scratch(step).end;
  if (stage->use_winograd && gp_winograd_pays(step)) gp_measure_winograd(step);
  return NULL;
}

/* In a transposed convolution, tap t of the source's position p adds to the result at
 * p * stride - pad + t * dilation. Each tap is a product of its own, so none multiplies a zero. */

/* Returns the first row of the source that adds to `row` or a later one, at this reach. */
static int64_t gp_first_adding(const gp_step *step, int64_t item, int64_t y, int64_t reach) {
  const int64_t distance = gp_larger(y + step->pads[GP_Y] - reach, 0);
  return gp_row_in_item(step, item, gp_divide_up(distance, step->stage->window.strides[GP_Y]));
}

/* Returns the rows of the source that add to these, from the nearest reach to the farthest. */
static gp_range gp_rows_adding(const gp_step *step, gp_range rows, int64_t near, int64_t far) {
  const int64_t height = step->image.size[GP_Y], last = rows.end - 1;
  return (gp_range){gp_first_adding(step, rows.first / height, rows.first % height, far),
                    gp_first_adding(step, last / height, last % height + 1, near)};
}

static gp_range gp_rows_transposed(const gp_step *step, gp_range rows) {
  return gp_rows_adding(step, rows, 0, gp_extent(&step->stage->window, GP_Y) - 1);
}

/* Adds the products of some pixels of the source to the result. */
static void gp_scatter(const gp_piece *piece, gp_range pixels, const int64_t reach[2],
                       int64_t stride) {
  const gp_step *step = piece->step;
  const int64_t *size = piece->result.size, height = piece->source.size[GP_Y];
  const int64_t width = piece->source.size[GP_X], count = gp_length(piece->channels);
  for (int64_t row = pixels.first / width; row * width < pixels.end; row++) {
    const int64_t y = gp_origin(step, GP_Y, row % height) + reach[GP_Y], start = row * width;
    if (y < 0 || y >= size[GP_Y]) continue;
    float *line =
        gp_pixel(&piece->result, row / height * size[GP_Y] + y, 0) + piece->channels.first;
    const int64_t end = gp_smaller(start + width, pixels.end);
    for (int64_t pixel = gp_larger(start, pixels.first); pixel < end; pixel++) {
      const int64_t x = gp_origin(step, GP_X, pixel - start) + reach[GP_X];
      if (x < 0 || x >= size[GP_X]) continue;
      const float *from = piece->scratch + (pixel - pixels.first) * stride;
      float *to = line + x * piece->result.pitch;
      for (int64_t c = 0; c < count; c += GP_LANES)
        gp_write(to + c, gp_read(to + c) + gp_read(from + c));
    }
  }
}

static void gp_add_tap(const gp_piece *piece, int64_t ty, int64_t tx) {
  const gp_step *step = piece->step;
  const gp_window *window = &step->stage->window;
  const int64_t reach[2] = {ty * window->dilations[GP_Y], tx * window->dilations[GP_X]};
  const gp_range rows = gp_rows_adding(step, piece->rows, reach[GP_Y], reach[GP_Y]);
  const gp_range pixels = gp_pixels_of(&piece->source, rows);
  if (gp_length(pixels) <= 0) return;
  const int64_t depth = piece->source.channels, tap = ty * window->size[GP_X] + tx;
  const int64_t column = tap * gp_round_up(step->image.channels, GP_PANEL) + piece->channels.first;
  const int64_t block = gp_part_size(gp_length(pixels), GP_DIRECT_ROWS, GP_GEMM_ROWS);
  for (int64_t first = pixels.first; first < pixels.end; first += block) {
    const gp_range own = {first, gp_smaller(first + block, pixels.end)};
    const gp_gemm_args p = {
        .product = &GP_EXTERN(gp_float32),
        .left = gp_pixel(&piece->source, 0, first),
        .left_stride = piece->source.pitch,
        .right = gp_weights(step) + column * depth,
        .panel_stride = depth * GP_PANEL,
        .depth = depth,
        .slice = gp_slice_depth(depth),
        .result = piece->scratch,
        .result_stride = gp_pitch_for(step->image.channels),
    };
    gp_gemm(&p, gp_length(own), gp_length(piece->channels), p.right);
    gp_scatter(piece, own, reach, p.result_stride);
  }
}

static void gp_compute_transposed(const gp_piece *piece) {
  gp_trace("region/transposed");
  const gp_range pixels = gp_pixels_of(&piece->result, piece->rows);
  for (int64_t pixel = pixels.first; pixel < pixels.end; pixel++)
    for (int64_t c = piece->channels.first; c < piece->channels.end; c += GP_LANES) {
      GP_OPAQUE(c); /* or the loop becomes a call of memcpy, which is slow for short rows */
      gp_write(gp_pixel(&piece->result, 0, pixel) + c, gp_read(piece->kept + c));
    }
  const gp_window *window = &piece->step->stage->window;
  for (int64_t ty = 0; ty < window->size[GP_Y]; ty++)
    for (int64_t tx = 0; tx < window->size[GP_X]; tx++) gp_add_tap(piece, ty, tx);
}

const char *GP_EXTERN(gp_measure_transposed)(gp_step *step, const gp_call *call) {
  step->rows_read = gp_rows_transposed;
  step->compute = gp_compute_transposed;
  const gp_window *window = &step->stage->window;
  const gp_image *source = gp_source(step);
  for (int axis = GP_Y; axis <= GP_X; axis++) {
    step->pads[axis] = window->pads_before[axis];
    step->image.size[axis] = gp_transposed_size(window, axis, source->size[axis]);
  }
  const char *problem =
      gp_measure_layer(step, call, gp_taps(window), source->channels, step->image.channels);
  if (problem) return problem;
  const int64_t growth = gp_divide_up(gp_area(&step->image), gp_larger(gp_area(source), 1));
  step->cost = gp_divide_up(step->cost * gp_taps(window), growth);
  step->least_pixels *= growth;
  step->splits_channels = true;
  step->scratch_floats =
      gp_round_up(GP_DIRECT_ROWS, GP_GEMM_ROWS) * gp_pitch_for(step->image.channels);
  return NULL;
}
