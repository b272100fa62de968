/* A chain is steps of which each is the only reader of the one before. They run together, a band of
 * rows at a time, so that only the last image ever leaves the cache:
 *
 *     expand           depthwise        project
 *     | kept rows |
 *     | new rows  | -> | new rows | ->  | band |
 *
 * Each earlier image has a buffer that slides down it, and keeps the rows that the next band reads
 * again. Tasks share the rows, or for large weights the channels. */
#pragma once

#include "loops/workspace.h"
#include "region/flush.h"

enum {
  GP_MAX_CHAIN = 8,
  GP_BAND_FLOATS = 1 << 15,   /* in all the images of a chain */
  GP_CACHED_IMAGE = 1 << 15,  /* a smaller one gains nothing from a chain */
  GP_CHAIN_WEIGHTS = 1 << 17, /* each band reads them all */
  GP_CHANNEL_UNIT = GP_GEMM_PANELS * GP_PANEL,
};

typedef struct {
  const gp_call *call;
  gp_step *steps;
  int count;
  int64_t row_unit, band;
  bool by_channels;
} gp_chain;

static const gp_image *gp_last_image(const gp_chain *chain) {
  return &chain->steps[chain->count - 1].image;
}

static bool gp_may_follow(const gp_step *step, const gp_step *next) {
  const gp_stage *stage = step->stage;
  if (!step->compute || stage->kind == GP_CONCAT || stage->host) return false;
  if (!next->rows_read || gp_input(next, 0) != step || step->readers != 1) return false;
  if (!gp_pixel_count(&step->image) || !gp_pixel_count(&next->image)) return false;
  return next->stage->kind != GP_MAP || gp_same_pixels(&step->image, &next->image);
}

/* Returns how many of the steps, from the first on, form a chain. */
static int gp_chain_length(const gp_step *steps, int most, int threads) {
  int count = 1;
  for (int64_t weights = steps[0].weights; count < gp_smaller(most, GP_MAX_CHAIN); count++) {
    const gp_step *step = &steps[count - 1], *next = &steps[count];
    if (!gp_may_follow(step, next)) break;
    /* With too few rows, threads can only share the channels of each layer by itself. */
    const bool shares_channels = steps->splits_channels && next->is_channelwise;
    if (gp_rows(&next->image) < threads && !shares_channels) break;
    const bool is_large = gp_pixel_count(&step->image) * step->image.pitch > GP_CACHED_IMAGE;
    weights += next->weights;
    if (next->weights && weights > GP_CHAIN_WEIGHTS) break;
    if (!is_large && !next->is_channelwise) break;
  }
  return count;
}

/* Rounds a row of the batch to a multiple of `unit` within its item, or to the item's end. */
static int64_t gp_align_row(const gp_image *image, int64_t row, int64_t unit, bool up) {
  if (unit == 1) return row;
  const int64_t height = image->size[GP_Y], y = row % height;
  return row - y + (up ? gp_smaller(gp_round_up(y, unit), height) : y / unit * unit);
}

/* Each band moves these rows of the source, so it should not be lower than they are. */
static double gp_halo(const gp_step *step) {
  const gp_window *window = &step->stage->window;
  if (!window->size[GP_Y] || step->stage->kind == GP_TRANSPOSED) return 0;
  return gp_extent(window, GP_Y) - window->strides[GP_Y];
}

/* Returns how many rows of the last image make a band. */
static int64_t gp_band_rows(const gp_chain *chain) {
  const int64_t rows = gp_rows(gp_last_image(chain));
  double floats = 0, least = 1;
  for (const gp_step *step = chain->steps; step < chain->steps + chain->count; step++) {
    const double pixels = (double)gp_pixel_count(&step->image) / rows;
    if (step->stage->kind != GP_EXPORT) floats += pixels * step->image.pitch;
    least = fmax(least, step->least_pixels / pixels);
    if (step > chain->steps) least = fmax(least, gp_halo(step) * rows / gp_rows(gp_source(step)));
  }
  return gp_round_up(ceil(fmax(least, GP_BAND_FLOATS / fmax(floats, 1))), chain->row_unit);
}

/* The buffer of an image holds these rows, of which the first is at its start. */
typedef struct {
  float *start;
  gp_range held;
  int64_t most_rows;
} gp_slider;

typedef struct {
  const gp_chain *chain;
  gp_piece pieces[GP_MAX_CHAIN];
  gp_slider sliders[GP_MAX_CHAIN];
} gp_chain_task;

/* Makes room for the rows `wanted`, and returns those of them that are still to be computed. */
static gp_range gp_slide(gp_slider *slider, gp_piece *piece, gp_range wanted) {
  const gp_image *image = &piece->step->image;
  const int64_t unit = piece->step->row_unit, line = image->size[GP_X] * image->pitch;
  if (wanted.end <= slider->held.end || gp_length(wanted) <= 0) return (gp_range){0, 0};
  const gp_range fresh = {
      gp_larger(gp_align_row(image, wanted.first, unit, false), slider->held.end),
      gp_align_row(image, wanted.end, unit, true)};
  const int64_t first = gp_smaller(wanted.first, fresh.first);
  if (slider->start) {
    const float *kept = slider->start + (first - slider->held.first) * line;
    if (first < fresh.first)
      memmove(slider->start, kept, (fresh.first - first) * line * sizeof(float));
    piece->result.data = (float *)((uintptr_t)slider->start - first * line * sizeof(float));
  }
  slider->held = (gp_range){first, fresh.end};
  slider->most_rows = gp_larger(slider->most_rows, gp_length(slider->held));
  return fresh;
}

/* A dry run computes nothing, and finds how large the buffers have to be. */
static void gp_run_bands(gp_chain_task *task, gp_range rows, bool is_dry) {
  const gp_chain *chain = task->chain;
  const int last = chain->count - 1;
  const int64_t bands = gp_larger(gp_length(rows) / chain->band, 1);
  const int64_t band = gp_divide_up(gp_length(rows), bands);
  gp_piece *pieces = task->pieces;
  for (int i = 0; i < last; i++) task->sliders[i].held = (gp_range){0, 0};
  for (int64_t row = rows.first; row < rows.end; row = pieces[last].rows.end) {
    const int64_t end = gp_align_row(gp_last_image(chain), row + band, chain->row_unit, true);
    pieces[last].rows = (gp_range){row, gp_smaller(end, rows.end)};
    int first = last;
    for (; first > 0; first--) {
      const gp_step *step = pieces[first].step;
      gp_piece *earlier = &pieces[first - 1];
      const gp_range wanted = step->rows_read(step, pieces[first].rows);
      earlier->rows = gp_slide(&task->sliders[first - 1], earlier, wanted);
      pieces[first].source = earlier->result;
      if (!gp_length(earlier->rows)) break;
    }
    for (int i = first; i <= last && !is_dry; i++) gp_compute_piece(&pieces[i]);
  }
}

/* Returns whether there was the memory. */
static bool gp_open_task(gp_chain_task *task, gp_workspace *workspace) {
  const gp_chain *chain = task->chain;
  float *scratch;
  gp_buffer buffers[2 * GP_MAX_CHAIN] = {{.pointer = &scratch}};
  int count = 1;
  for (int i = 0; i < chain->count; i++) {
    const gp_step *step = &chain->steps[i];
    buffers[0].floats = gp_larger(buffers[0].floats, step->scratch_floats);
    buffers[count++] = (gp_buffer){.pointer = &task->pieces[i].kept, .floats = step->kept_floats};
    if (i == chain->count - 1) break;
    const int64_t pixels = task->sliders[i].most_rows * step->image.size[GP_X];
    buffers[count++] = (gp_buffer){.pointer = &task->sliders[i].start,
                                   .floats = pixels * step->image.pitch + GP_PANEL};
  }
  for (int i = 0; i < count; i++)
    buffers[i].floats = gp_round_up(buffers[i].floats, GP_LINE_FLOATS);
  if (!gp_workspace_require(chain->call, workspace, buffers, count)) return false;
  for (int i = 0; i < chain->count; i++) task->pieces[i].scratch = scratch;
  return true;
}

/* The items are units of channels, or rows. */
static void gp_run_chain_task(void *argument, int64_t first, int64_t end) {
  const gp_chain *chain = argument;
  const gp_image *image = gp_last_image(chain);
  gp_chain_task task = {.chain = chain};
  gp_range rows = {0, gp_rows(image)};
  if (!chain->by_channels)
    rows = (gp_range){gp_align_row(image, first, chain->row_unit, true),
                      gp_align_row(image, end, chain->row_unit, true)};
  if (!gp_length(rows)) return;
  for (int i = 0; i < chain->count; i++) {
    const gp_step *step = &chain->steps[i];
    gp_piece *piece = &task.pieces[i];
    *piece = (gp_piece){.step = step, .result = step->image, .channels = {0, step->image.channels}};
    if (step->stage->inputs.count) piece->source = *gp_source(step);
    if (chain->by_channels)
      piece->channels =
          (gp_range){first * GP_CHANNEL_UNIT, gp_smaller(end * GP_CHANNEL_UNIT, image->channels)};
  }
  if (chain->count > 1) gp_run_bands(&task, rows, true);

  gp_workspace workspace;
  if (!gp_open_task(&task, &workspace)) return;
  if (chain->count > 1 && gp_length(rows) >= 2 * chain->band) gp_trace("region/bands");
  for (int i = 0; i < chain->count; i++)
    if (chain->steps[i].prepare) chain->steps[i].prepare(&task.pieces[i]);
  gp_run_bands(&task, rows, false);
  gp_workspace_close(&workspace);
}

/* Tasks that share the rows each read all the weights, and those that share the channels each read
 * all the source. */
static bool gp_prefers_channels(const gp_chain *chain, int64_t tasks) {
  const gp_step *first = chain->steps;
  bool can = tasks > 1 && first->splits_channels && first->image.channels > GP_CHANNEL_UNIT;
  for (int i = 1; i < chain->count; i++) can &= chain->steps[i].is_channelwise;
  if (!can) return false;
  const gp_image *source = gp_source(first);
  return gp_rows(gp_last_image(chain)) < tasks * chain->row_unit ||
         first->weights > 2 * gp_pixel_count(source) * source->channels *
                              gp_larger(gp_taps(&first->stage->window) / 3, 1);
}

static OrtStatus *gp_run_chain(const gp_call *call, gp_step *steps, int count) {
  gp_chain chain = {.call = call, .steps = steps, .count = count, .row_unit = 1};
  const gp_image *image = gp_last_image(&chain);
  if (!gp_pixel_count(image)) return NULL;
  double work = 0;
  for (const gp_step *step = steps; step < steps + count; step++) {
    work += (double)gp_pixel_count(&step->image) * step->image.channels * step->cost;
    work += (double)step->weights * GP_MOVE_COST;
    chain.row_unit = gp_larger(chain.row_unit, step->row_unit);
  }
  chain.band = gp_band_rows(&chain);
  /* Each task repeats the halos and reads the weights, so there is only one for each thread. */
  const int64_t tasks = gp_smaller(gp_task_count(call, work / GP_TASK_PRODUCTS), call->threads);
  chain.by_channels = gp_prefers_channels(&chain, tasks);
  const int64_t items =
      chain.by_channels ? gp_divide_up(image->channels, GP_CHANNEL_UNIT) : gp_rows(image);
  const gp_job job = {.run = gp_run_chain_task, .argument = &chain, .items = items, .tasks = tasks};
  return gp_in_parallel(call, job);
}
