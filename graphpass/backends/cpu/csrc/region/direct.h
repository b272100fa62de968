/* A dense convolution is a matrix product. Each row of its left operand is the window of one pixel,
 * [y][x][channel]. It is read where it lies, by way of a table with a run for each tap. With few
 * channels, a run is a whole row of taps. A window as wide as the image is one run, and a 1x1
 * window needs no table. */
#pragma once

#include "region/layer.h"

enum {
  GP_DIRECT_ROWS = 96,
  GP_BLOCK_FLOATS = 1 << 12, /* shallow windows come in larger blocks, up to this size */
  GP_DIRECT_DEPTH = 384,
  GP_SHORT_RUN = 32,
  GP_ROUNDED_ROWS = 8, /* of the result; each such part rounds the source under its halo again */
  GP_CACHED_BLOCK = 1 << 14, /* the groups of a smaller one need no prefetching */
};

static int64_t gp_group_channels(const gp_step *step) {
  return gp_source(step)->channels / step->stage->groups;
}

static int64_t gp_depth(const gp_step *step) {
  return gp_taps(&step->stage->window) * gp_group_channels(step);
}

static bool gp_rounds(const gp_step *step) { return gp_is_quantized(step->packing.product); }

/* Returns the lines in a panel of the weights. */
static int64_t gp_lines(const gp_step *step) {
  return gp_taps(&step->stage->window) * step->packing.panel_words / GP_PANEL;
}

static bool gp_is_pointwise(const gp_step *step) {
  return gp_taps(&step->stage->window) == 1 && !step->pads[GP_Y] && !step->pads[GP_X] &&
         step->stage->window.strides[GP_Y] == 1 && step->stage->window.strides[GP_X] == 1 &&
         gp_same_pixels(&step->image, gp_source(step));
}

/* Returns whether nothing lies between the taps of a row. */
static bool gp_taps_adjoin(const gp_step *step) {
  const int64_t distance = step->stage->window.dilations[GP_X] * gp_source(step)->pitch;
  return distance == gp_group_channels(step) && !gp_rounds(step);
}

/* Returns whether each window is some whole rows of the source, with no padding. */
static bool gp_spans_rows(const gp_step *step) {
  const gp_window *window = &step->stage->window;
  const int64_t *source = gp_source(step)->size, *result = step->image.size;
  if (!gp_taps_adjoin(step) || window->dilations[GP_Y] > 1) return false;
  if (step->pads[GP_Y] || step->pads[GP_X]) return false;
  return window->size[GP_X] == source[GP_X] && result[GP_X] == 1 &&
         gp_origin(step, GP_Y, result[GP_Y] - 1) + window->size[GP_Y] <= source[GP_Y];
}

/* Returns how many taps make one run. */
static int64_t gp_run_taps(const gp_step *step) {
  const gp_window *window = &step->stage->window;
  if (gp_spans_rows(step)) return gp_taps(window);
  return gp_taps_adjoin(step) && gp_group_channels(step) < GP_SHORT_RUN ? window->size[GP_X] : 1;
}

static int64_t gp_run_count(const gp_step *step) {
  return gp_taps(&step->stage->window) / gp_run_taps(step);
}

static int64_t gp_block_rows(const gp_step *step) {
  return gp_round_up(gp_larger(GP_DIRECT_ROWS, GP_BLOCK_FLOATS / gp_depth(step)), GP_GEMM_ROWS);
}

/* Returns for how many pixels of the result the source is rounded at a time. */
static int64_t gp_part_pixels(const gp_step *step) {
  const int64_t width = step->image.size[GP_X];
  if (gp_is_pointwise(step)) return gp_block_rows(step);
  const int64_t least = step->stage->window.size[GP_Y] > 1 ? GP_ROUNDED_ROWS : 1;
  return gp_larger(gp_divide_up(gp_block_rows(step), width), least) * width;
}

/* Returns a bound on the pixels of the source under such a part, which may span several items. */
static int64_t gp_rounded_pixels(const gp_step *step) {
  if (gp_is_pointwise(step)) return gp_part_pixels(step);
  const gp_window *window = &step->stage->window;
  const int64_t rows = gp_part_pixels(step) / step->image.size[GP_X] + 1;
  const int64_t items = rows / step->image.size[GP_Y] + 2, stride = window->strides[GP_Y];
  const int64_t read = rows * stride + items * (gp_extent(window, GP_Y) + stride);
  return gp_smaller(read, gp_rows(gp_source(step))) * gp_source(step)->size[GP_X];
}

/* These are the parts of the scratch, by where they start. The table of runs comes first. */
typedef struct {
  int64_t zeros, copies, results, rounded, end;
} gp_direct_scratch;

static gp_direct_scratch gp_plan_scratch(const gp_step *step) {
  const int64_t rows = gp_block_rows(step), taps = gp_run_taps(step), groups = step->stage->groups;
  const int64_t filters = gp_round_up(step->image.channels / groups, GP_COLUMN_UNIT);
  gp_direct_scratch s = {.zeros = rows * gp_run_count(step) * sizeof(float *) / sizeof(float)};
  s.copies = s.zeros + taps * gp_source(step)->channels;
  const bool has_copies = taps > 1 && !gp_spans_rows(step);
  s.results = gp_round_up(s.copies + (has_copies ? rows * gp_depth(step) : 0), GP_LINE_FLOATS);
  s.end = s.rounded = s.results + (groups > 1 ? rows * filters : 0);
  if (gp_rounds(step)) s.end += gp_rounded_floats(&step->packing, gp_rounded_pixels(step));
  return s;
}

/* A line is one row of the source, as one run of a window sees it. */
typedef struct {
  const float *pixels;
  int64_t width, pitch, taps;
  const float *zeros;
  float *copies; /* is the first free float */
} gp_line;

static bool gp_is_inside(const gp_line *line, int64_t x) {
  return x >= 0 && x + line->taps <= line->width;
}

/* A run that is partly in the padding is copied. */
static const float *gp_border_run(gp_line *line, int64_t x) {
  const int64_t first = gp_larger(x, 0), end = gp_smaller(x + line->taps, line->width);
  if (first >= end) return line->zeros;
  float *copy = line->copies;
  line->copies += line->taps * line->pitch;
  memset(copy, 0, line->taps * line->pitch * sizeof(float));
  memcpy(copy + (first - x) * line->pitch, line->pixels + first * line->pitch,
         (end - first) * line->pitch * sizeof(float));
  return copy;
}

/* Lists `count` runs, from the one at `x` on. */
static void gp_list_line(gp_line *line, int64_t x, int64_t stride, int64_t count,
                         const float **starts) {
  int64_t first = 0, end = count;
  for (; first < end && !gp_is_inside(line, x + first * stride); first++)
    starts[first] = gp_border_run(line, x + first * stride);
  for (; first < end && !gp_is_inside(line, x + (end - 1) * stride); end--)
    starts[end - 1] = gp_border_run(line, x + (end - 1) * stride);
  const float *start = line->pixels + (x + first * stride) * line->pitch;
  const int64_t step = stride * line->pitch;
  enum { GP_POINTERS = GP_LANES / 2 };
  int64_t __attribute__((vector_size(sizeof(gp_f32)))) reaches;
  GP_UNROLLED(n, GP_POINTERS) reaches[n] = n * step * sizeof(float);
  for (; first + GP_POINTERS <= end; first += GP_POINTERS, start += GP_POINTERS * step) {
    const __typeof__(reaches) addresses = reaches + (intptr_t)start;
    memcpy(starts + first, &addresses, sizeof addresses);
  }
  for (; first < end; first++, start += step) starts[first] = start;
}

static gp_runs gp_list_spanning_windows(const gp_piece *piece, gp_range pixels) {
  gp_trace("region/spanning");
  const int64_t height = piece->result.size[GP_Y];
  const float **table = (const float **)piece->scratch;
  for (int64_t pixel = pixels.first, item = pixel / height; pixel < pixels.end; pixel++) {
    if (pixel == (item + 1) * height) item++; /* a division is slow */
    const int64_t top = gp_origin(piece->step, GP_Y, pixel - item * height);
    table[pixel - pixels.first] =
        gp_pixel(&piece->source, item * piece->source.size[GP_Y] + top, 0);
  }
  return (gp_runs){.starts = table, .count = 1, .stride = gp_length(pixels)};
}

static gp_runs gp_list_runs(const gp_piece *piece, gp_range pixels, const gp_direct_scratch *s) {
  const gp_step *step = piece->step;
  if (gp_spans_rows(step)) return gp_list_spanning_windows(piece, pixels);
  const gp_window *window = &step->stage->window;
  const int64_t width = piece->result.size[GP_X], stride = gp_length(pixels);
  const float **table = (const float **)piece->scratch;
  gp_line line = {.pitch = piece->source.pitch,
                  .taps = gp_run_taps(step),
                  .zeros = piece->scratch + s->zeros,
                  .copies = piece->scratch + s->copies};
  for (int64_t pixel = pixels.first, row = pixel / width; pixel < pixels.end; row++) {
    const gp_window_row top = gp_window_row_at(step, row);
    const int64_t left = gp_origin(step, GP_X, pixel - row * width);
    const int64_t count = gp_smaller(pixels.end, (row + 1) * width) - pixel;
    const float **starts = table + pixel - pixels.first;
    for (int64_t ty = 0; ty < window->size[GP_Y]; ty++) {
      line.pixels = gp_pixel(&piece->source, top.row + ty * window->dilations[GP_Y], 0);
      line.width = ty >= top.taps.first && ty < top.taps.end ? piece->source.size[GP_X] : 0;
      for (int64_t tx = 0; tx < window->size[GP_X]; tx += line.taps, starts += stride)
        gp_list_line(&line, left + tx * window->dilations[GP_X], window->strides[GP_X], count,
                     starts);
    }
    pixel += count;
  }
  return (gp_runs){
      .starts = table, .count = gp_run_count(step), .stride = stride, .zeros = line.zeros};
}

/* Shallow runs are taken several at a time, and a deep one in equal parts. */
static int64_t gp_slice_depth(int64_t run) {
  return run > GP_DIRECT_DEPTH ? gp_part_size(run, GP_DIRECT_DEPTH, GP_UNROLL) : GP_DIRECT_DEPTH;
}

/* A group has only a line or two of each pixel, which the CPU does not see coming. */
static gp_prefetcher *gp_prefetch_group(const gp_piece *piece, gp_range pixels, int64_t group,
                                        gp_prefetcher *prefetcher) {
  const gp_step *step = piece->step;
  const int64_t width = piece->result.size[GP_X], channels = gp_group_channels(step);
  const int64_t filters = step->image.channels / step->stage->groups;
  const gp_range rows = {pixels.first / width, gp_divide_up(pixels.end, width)};
  const gp_range read = gp_pixels_of(&piece->source, gp_rows_under_windows(step, rows));
  const gp_footprint source = {
      .start = gp_pixel(&piece->source, 0, read.first) + group * channels,
      .length = channels,
      .rows = gp_length(read),
      .row_stride = piece->source.pitch,
      .planes = 1,
  };
  return gp_prefetch_during(prefetcher, source, gp_length(pixels) * filters);
}

/* A group's last column unit may run into the next group, which is computed after it. */
static void gp_convolve_block(const gp_piece *piece, gp_range pixels, int64_t group, gp_runs runs,
                              float *spare) {
  const gp_step *step = piece->step;
  const int64_t depth = gp_lines(step), filters = step->image.channels / step->stage->groups;
  const int64_t channel = group * gp_group_channels(step), first = piece->channels.first;
  const int64_t filter = group * filters + first;
  gp_gemm_args p = {
      .product = step->packing.product,
      .details = &step->packing,
      .left = gp_pixel(&piece->source, 0, pixels.first) + channel,
      .left_stride = piece->source.pitch,
      .right = gp_weights(step) + (group * gp_round_up(filters, GP_PANEL) + first) * depth,
      .panel_stride = depth * GP_PANEL,
      .depth = depth,
      .result = gp_pixel(&piece->result, 0, pixels.first) + filter,
      .result_stride = piece->result.pitch,
      .bias = piece->kept + filter,
      .bounds = gp_bounds(step),
  };
  gp_prefetcher prefetcher;
  if (group + 1 < step->stage->groups && piece->source.pitch * gp_length(pixels) > GP_CACHED_BLOCK)
    p.prefetcher = gp_prefetch_group(piece, pixels, group + 1, &prefetcher);
  if (runs.count) {
    p.runs = runs;
    p.runs.offset = channel;
    p.depth /= runs.count;
  }
  p.slice = gp_slice_depth(p.depth);
  const int64_t rows = gp_length(pixels), columns = gp_smaller(filters, gp_length(piece->channels));
  const int64_t padded = gp_round_up(columns, GP_COLUMN_UNIT);
  if (filter + padded <= gp_round_up(step->image.channels, GP_COLUMN_UNIT))
    return gp_gemm(&p, rows, columns, p.right);

  /* The group would run into the next pixel, so it goes by way of the scratch. */
  float *to = p.result;
  p.result = spare;
  p.result_stride = padded;
  gp_gemm(&p, rows, columns, p.right);
  for (int64_t row = 0; row < rows; row++)
    memcpy(to + row * piece->result.pitch, p.result + row * padded, columns * sizeof(float));
}

static void gp_convolve_blocks(const gp_piece *piece, gp_range pixels) {
  const gp_step *step = piece->step;
  const gp_direct_scratch s = gp_plan_scratch(step);
  const int64_t block = gp_part_size(gp_length(pixels), gp_block_rows(step), GP_GEMM_ROWS);
  const bool has_runs = !gp_is_pointwise(step);
  if (has_runs) memset(piece->scratch + s.zeros, 0, (s.copies - s.zeros) * sizeof(float));
  for (int64_t first = pixels.first; first < pixels.end; first += block) {
    const gp_range own = {first, gp_smaller(first + block, pixels.end)};
    const gp_runs runs = has_runs ? gp_list_runs(piece, own, &s) : (gp_runs){0};
    for (int64_t group = 0; group < step->stage->groups; group++)
      gp_convolve_block(piece, own, group, runs, piece->scratch + s.results);
  }
}

/* A quantized convolution reads a rounded copy of the source, a part at a time. */
static void gp_convolve_pixels(const gp_piece *piece, gp_range pixels) {
  const gp_step *step = piece->step;
  if (!gp_rounds(step)) return gp_convolve_blocks(piece, pixels);
  const gp_packing *f = &step->packing;
  gp_trace(f->product->region_variant);
  const int64_t width = piece->result.size[GP_X], pitch = f->row_words;
  const int64_t unit = gp_is_pointwise(step) ? GP_GEMM_ROWS : width;
  const int64_t part = gp_part_size(gp_length(pixels), gp_part_pixels(step), unit);
  float *rounded = piece->scratch + gp_plan_scratch(step).rounded;
  gp_piece on_rounded = *piece;
  on_rounded.source.pitch = pitch;
  for (int64_t first = pixels.first; first < pixels.end; first += part) {
    const gp_range own = {first, gp_smaller(first + part, pixels.end)};
    const gp_range rows = {own.first / width, gp_divide_up(own.end, width)};
    const gp_range read = gp_is_pointwise(step)
                              ? own
                              : gp_pixels_of(&piece->source, gp_rows_under_windows(step, rows));
    f->product->round_rows(rounded, gp_pixel(&piece->source, 0, read.first), piece->source.pitch,
                           gp_length(read), f);
    on_rounded.source.data = (float *)((uintptr_t)rounded - read.first * pitch * sizeof(float));
    gp_convolve_blocks(&on_rounded, own);
  }
}
