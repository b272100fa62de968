/* A depthwise microkernel keeps a strip of pixels in registers, for one vector of channels. The
 * common windows have microkernels of their own, which read each input once for all its taps. */
#include "region/layer.h"

enum {
  GP_STRIP_PIXELS = 8,
  GP_MAX_TAPS = 7,
  GP_DEPTHWISE_FLOATS = 1 << 12, /* the rows under a window stay in the level 1 cache */
};

typedef struct {
  const gp_piece *piece;
  gp_range channels;
  int64_t row;
  gp_window_row top;
} gp_depthwise_row;

/* Adds one row of the window. Bit i of `inside` tells whether column i is in the source. */
GP_INLINE void gp_add_line(gp_f32 *sums, const float *from, int64_t pitch, const float *weights,
                           uint32_t inside, int taps, int stride, int width) {
  gp_f32 held[GP_MAX_TAPS];
  GP_UNROLLED(t, taps) held[t] = gp_read(weights + t * GP_PANEL);
  GP_UNROLLED(column, (width - 1) * stride + taps) {
    if (inside >> column & 1) {
      const gp_f32 input = gp_read(from);
      GP_UNROLLED(t, taps) {
        const int x = (column - t) / stride;
        if (column >= t && x * stride == column - t && x < width)
          sums[x] = gp_accumulate(sums[x], input, held[t]);
      }
    }
    from += pitch;
    GP_OPAQUE(from);
  }
}

/* Does the same for any window, whose first column is `left`. */
GP_INLINE void gp_add_any_line(gp_f32 *sums, const gp_piece *piece, const float *from,
                               const float *weights, int64_t left, bool at_border) {
  const gp_window *window = &piece->step->stage->window;
  const int64_t pitch = piece->source.pitch, stride = window->strides[GP_X];
  const uint64_t width = piece->source.size[GP_X];
  for (int64_t t = 0, reach = 0; t < window->size[GP_X]; t++, reach += window->dilations[GP_X]) {
    const gp_f32 weight = gp_read(weights + t * GP_PANEL);
    const float *input = from + reach * pitch;
    GP_UNROLLED(x, GP_STRIP_PIXELS) {
      if (!at_border || (uint64_t)(left + reach + x * stride) < width)
        sums[x] = gp_accumulate(sums[x], gp_read(input), weight);
      input += stride * pitch;
      GP_OPAQUE(input);
    }
  }
}

/* The last four are constants wherever this is inlined. With no `taps`, it takes any window. */
GP_INLINE void gp_depthwise_microkernel(const gp_depthwise_row *d, int64_t x, bool at_border,
                                        int taps, int stride, int width) {
  const gp_piece *piece = d->piece;
  const gp_stage *stage = piece->step->stage;
  const int64_t pitch = piece->source.pitch, result_pitch = piece->result.pitch;
  const int64_t left = gp_origin(piece->step, GP_X, x), depth = gp_taps(&stage->window);
  const int64_t down = stage->window.dilations[GP_Y] * piece->source.size[GP_X] * pitch;
  const int64_t line = stage->window.size[GP_X] * GP_PANEL, lines = gp_length(d->top.taps);
  const int64_t pixels = at_border ? piece->result.size[GP_X] - x : width;
  const float *corner = gp_pixel(&piece->source, d->top.row, left) + d->top.taps.first * down;
  const float *filters = gp_weights(piece->step) + d->top.taps.first * line, *bias = piece->kept;
  float *result = gp_pixel(&piece->result, d->row, x);
  uint32_t inside = ~0u;
  if (at_border) {
    const int first = gp_smaller(gp_larger(-left, 0), 31);
    const int end = gp_smaller(gp_larger(piece->source.size[GP_X] - left, 0), 31);
    inside = (~0u << first) & ~(~0u << end);
  }
  for (uint64_t c = d->channels.first, end = d->channels.end; c < end; c += GP_LANES) {
    const float *from = corner + c,
                *weights = filters + c / GP_PANEL * GP_PANEL * depth + c % GP_PANEL;
    gp_f32 sums[GP_STRIP_PIXELS];
    GP_UNROLLED(i, width) sums[i] = gp_read(bias + c);
    for (int64_t n = lines; n > 0; n--, from += down, weights += line) {
      if (taps) gp_add_line(sums, from, pitch, weights, inside, taps, stride, width);
      else gp_add_any_line(sums, piece, from, weights, left, at_border);
    }
    const float low = stage->bounds[0], high = stage->bounds[1];
    float *to = result + c;
    GP_UNROLLED(i, width) {
      if (i < pixels) gp_write(to, gp_clamp(sums[i], low, high));
      to += result_pitch;
      GP_OPAQUE(to);
    }
  }
}

GP_INLINE void gp_depthwise_strips(const gp_depthwise_row *d, int taps, int stride, int width) {
  const gp_step *step = d->piece->step;
  const int64_t end = step->image.size[GP_X];
  const int64_t last_inside = d->piece->source.size[GP_X] - gp_extent(&step->stage->window, GP_X);
  for (int64_t x = 0; x < end; x += width) {
    const bool is_inside = x + width <= end && gp_origin(step, GP_X, x) >= 0 &&
                           gp_origin(step, GP_X, x + width - 1) <= last_inside;
    if (is_inside) gp_depthwise_microkernel(d, x, false, taps, stride, width);
    else gp_depthwise_microkernel(d, x, true, taps, stride, width);
  }
}

typedef void gp_row_function(const gp_depthwise_row *);

/* Many networks have maps of 7, 14 and 28 pixels, which strips of 8 would overhang. */
#define GP_WINDOWS(X) \
  X(3, 1, 8) X(3, 1, 7) X(3, 2, 8) X(3, 2, 7) X(5, 1, 8) X(5, 1, 7) X(5, 2, 7) X(7, 1, 8) X(7, 1, 7)
#define GP_DEFINE_WINDOW(taps, stride, width)                                       \
  static void gp_depthwise_##taps##_##stride##_##width(const gp_depthwise_row *d) { \
    gp_depthwise_strips(d, taps, stride, width);                                    \
  }

GP_WINDOWS(GP_DEFINE_WINDOW)
GP_DEFINE_WINDOW(0, 0, 8)

static gp_row_function *gp_row_function_for(const gp_step *step) {
  const gp_window *window = &step->stage->window;
  const int64_t pixels = step->image.size[GP_X];
  gp_row_function *best = gp_depthwise_0_0_8;
  int64_t least = INT64_MAX;
#define GP_TRY_WINDOW(taps, stride, width)                                  \
  if (window->size[GP_X] == taps && window->strides[GP_X] == stride &&      \
      window->dilations[GP_X] == 1 && gp_round_up(pixels, width) < least) { \
    best = gp_depthwise_##taps##_##stride##_##width;                        \
    least = gp_round_up(pixels, width);                                     \
  }
  GP_WINDOWS(GP_TRY_WINDOW)
  gp_trace(least == INT64_MAX ? "region/depthwise-any" : "region/depthwise");
  return best;
}

static void gp_compute_depthwise(const gp_piece *piece) {
  const gp_step *step = piece->step;
  gp_row_function *const compute_row = gp_row_function_for(step);
  const int64_t pixels = (piece->source.size[GP_X] + 1) * step->stage->window.size[GP_Y];
  const int64_t block = gp_part_size(
      gp_length(piece->channels), gp_larger(GP_DEPTHWISE_FLOATS / pixels, 2 * GP_PANEL), GP_PANEL);
  gp_depthwise_row d = {.piece = piece};
  for (int64_t first = piece->channels.first; first < piece->channels.end; first += block) {
    d.channels = (gp_range){first, gp_smaller(first + block, piece->channels.end)};
    for (d.row = piece->rows.first; d.row < piece->rows.end; d.row++) {
      d.top = gp_window_row_at(step, d.row);
      compute_row(&d);
    }
  }
}

const char *GP_EXTERN(gp_measure_depthwise)(gp_step *step, const gp_call *call) {
  step->compute = gp_compute_depthwise;
  gp_measure_window(step);
  const char *problem =
      gp_measure_layer(step, call, 1, gp_taps(&step->stage->window), step->image.channels);
  step->cost += GP_MOVE_COST;
  step->least_pixels = 0;
  step->splits_channels = step->is_channelwise = true;
  return problem;
}
