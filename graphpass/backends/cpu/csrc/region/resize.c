/* A resize enlarges an image by whole factors, from the nearest pixel or from the four around. */
#include "region/step.h"

/* A position of the result lies between these two of the source. */
typedef struct {
  int64_t low, high;
  float low_share, high_share;
} gp_neighbours;

/* The arithmetic is in float, as onnxruntime's is. */
static gp_neighbours gp_neighbours_of(const gp_step *step, int axis, int64_t position) {
  const gp_stage *stage = step->stage;
  const int64_t last = gp_source(step)->size[axis] - 1, scale = stage->scales[axis];
  if (stage->kind == GP_NEAREST) return (gp_neighbours){position / scale, position / scale};
  float at = (float)position / scale;
  if (stage->coordinates == GP_HALF_PIXEL) at = (position + 0.5f) / scale - 0.5f;
  if (stage->coordinates == GP_ALIGN_CORNERS)
    at = (float)position * last / gp_larger(step->image.size[axis] - 1, 1);
  at = at < 0 ? 0 : at > last ? last : at;
  const int64_t low = gp_smaller(at, last);
  if (low == last) return (gp_neighbours){low, low, 0.5f, 0.5f};
  return (gp_neighbours){low, low + 1, low + 1 - at, at - low};
}

static gp_range gp_rows_resized(const gp_step *step, gp_range rows) {
  const int64_t height = step->image.size[GP_Y], last = rows.end - 1;
  const int64_t source_height = gp_source(step)->size[GP_Y];
  const int64_t top = gp_neighbours_of(step, GP_Y, rows.first % height).low;
  const int64_t bottom = gp_neighbours_of(step, GP_Y, last % height).high;
  return (gp_range){rows.first / height * source_height + top,
                    last / height * source_height + bottom + 1};
}

static void gp_repeat_pixels(const gp_piece *piece, const float *from, float *to) {
  const gp_range channels = piece->channels;
  const int64_t scale = piece->step->stage->scales[GP_X], pitch = piece->result.pitch;
  for (int64_t x = 0; x < piece->source.size[GP_X]; x++, from += piece->source.pitch)
    for (int64_t i = 0; i < scale; i++, to += pitch)
      for (int64_t c = channels.first; c < channels.end; c += GP_LANES) {
        GP_OPAQUE(c); /* or the loop becomes a call of memcpy, which is slow for short rows */
        gp_write(to + c, gp_read(from + c));
      }
}

static void gp_blend_pixels(const gp_piece *piece, const float *above, const float *below,
                            gp_neighbours y, float *to) {
  const gp_neighbours *columns = (const gp_neighbours *)piece->kept;
  const gp_range channels = piece->channels;
  for (int64_t i = 0; i < piece->result.size[GP_X]; i++, to += piece->result.pitch) {
    const gp_neighbours x = columns[i];
    const int64_t left = x.low * piece->source.pitch, right = x.high * piece->source.pitch;
    for (int64_t c = channels.first; c < channels.end; c += GP_LANES) {
      gp_f32 sum = gp_read(above + left + c) * (x.low_share * y.low_share);
      sum = gp_fma(gp_read(above + right + c), gp_splat(x.high_share * y.low_share), sum);
      sum = gp_fma(gp_read(below + left + c), gp_splat(x.low_share * y.high_share), sum);
      sum = gp_fma(gp_read(below + right + c), gp_splat(x.high_share * y.high_share), sum);
      gp_write(to + c, sum);
    }
  }
}

static void gp_compute_resize(const gp_piece *piece) {
  const bool is_nearest = piece->step->stage->kind == GP_NEAREST;
  gp_trace(is_nearest ? "region/nearest" : "region/linear");
  const int64_t height = piece->result.size[GP_Y];
  for (int64_t row = piece->rows.first; row < piece->rows.end; row++) {
    const gp_neighbours y = gp_neighbours_of(piece->step, GP_Y, row % height);
    const int64_t top = row / height * piece->source.size[GP_Y];
    const float *above = gp_pixel(&piece->source, top + y.low, 0);
    float *to = gp_pixel(&piece->result, row, 0);
    if (is_nearest) gp_repeat_pixels(piece, above, to);
    else gp_blend_pixels(piece, above, gp_pixel(&piece->source, top + y.high, 0), y, to);
  }
}

static void gp_keep_columns(const gp_piece *piece) {
  gp_neighbours *columns = (gp_neighbours *)piece->kept;
  for (int64_t x = 0; piece->step->kept_floats && x < piece->result.size[GP_X]; x++)
    columns[x] = gp_neighbours_of(piece->step, GP_X, x);
}

const char *GP_EXTERN(gp_measure_resize)(gp_step *step, const gp_call *call) {
  step->rows_read = gp_rows_resized;
  step->prepare = gp_keep_columns;
  step->compute = gp_compute_resize;
  for (int axis = GP_Y; axis <= GP_X; axis++) step->image.size[axis] *= step->stage->scales[axis];
  if (step->stage->kind == GP_LINEAR)
    step->kept_floats = step->image.size[GP_X] * sizeof(gp_neighbours) / sizeof(float);
  step->splits_channels = step->is_channelwise = true;
  return NULL;
}
