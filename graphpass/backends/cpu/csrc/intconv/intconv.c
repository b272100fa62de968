/* The filters are the rows of a product, and the positions of a band its columns. With zero points
 * zx and zw, the sum over a window of (x - zx) * (w - zw) is
 *
 *     dot(x, w) - zx * (sum(w) - depth * zw) - zw * sum(x). */
#include "intconv/slab.h"
#include "loops/workspace.h"

enum {
  GP_SLAB_WORDS = 1 << 15,
  GP_BAND_POSITIONS = 384,
  GP_FILTER_BLOCK = 2 * GP_INTEGER_ROWS,
  GP_INTEGER_SPEEDUP = 3, /* over a product of floats */
};

typedef struct {
  int32_t *slab, *line, *window_sums;
  float *block, *shorts;
} gp_intconv_buffers;

static void gp_load_filters(const gp_intconv_plan *c, gp_gemm_args *p, const uint8_t *weights,
                            int64_t filters, float *shorts) {
  const bool widens = gp_takes_shorts(c->form);
  if (widens) gp_widen_items(shorts, weights, filters * c->words);
  p->left = widens ? shorts : (const float *)weights;
  p->left_stride = widens ? 2 * c->words : c->words;
}

static int64_t gp_block_pitch(const gp_intconv_plan *c) { return gp_odd_lines(c->band * c->pitch); }

static void gp_finish_filters(const gp_intconv_plan *c, float *block, int64_t item, int64_t filter,
                              int64_t filters, int64_t top, int64_t height) {
  const int64_t width = c->out[GP_X], block_pitch = gp_block_pitch(c);
  gp_view view = {
      .data = (char *)block,
      .item_bytes = sizeof(float),
      .shape = {4, {width, height, filters, 1}},
      .strides = {sizeof(float), c->pitch * sizeof(float), block_pitch * sizeof(float)},
  };
  int64_t start[GP_MAX_RANK] = {0, top, filter, item};
  if (c->op->spatial_axes == 1) {
    view.shape = (gp_shape){3, {width, filters, 1}};
    view.strides[1] = view.strides[2];
    start[1] = filter;
    start[2] = item;
  }
  gp_finish_block(&c->epilogue, &view, start, 0, filters * height * width);
}

/* The sum of each window is its product with a filter of ones. */
static void gp_sum_windows(const gp_intconv_plan *c, gp_gemm_args p, int64_t positions,
                           const gp_intconv_buffers *b) {
  int32_t *sums = b->window_sums;
  gp_load_filters(c, &p, (const uint8_t *)c->ones, 1, b->shorts);
  p.result = (float *)sums;
  gp_gemm(&p, 1, positions, NULL);
  for (int64_t i = 0; i < gp_round_up(positions, GP_PANEL); i += GP_LANES)
    gp_write_words(sums + i, __builtin_convertvector(gp_read(p.result + i), gp_i32));
}

static void gp_convolve_band(const gp_intconv_plan *c, const gp_intconv_buffers *b,
                             int64_t number) {
  const int64_t part = number % c->parts, band = number / c->parts % c->bands,
                item = number / c->parts / c->bands;
  const int64_t top = band * c->band, height = gp_smaller(c->band, c->out[GP_Y] - top);
  const int64_t positions = (height - 1) * c->pitch + c->out[GP_X];
  const int64_t blocks = gp_divide_up(c->op->filters, GP_FILTER_BLOCK);
  gp_integer_details details = {.form = c->form, .column_factors = b->window_sums};
  gp_gemm_args p = {
      .product = &gp_integer,
      .details = &details,
      .right = (const float *)b->slab,
      .panel_stride = GP_PANEL,
      .offsets = c->offsets,
      .depth = c->words,
      .result = b->block,
      .result_stride = gp_block_pitch(c),
  };
  gp_fill_slab(c, b->slab, b->line, item, top, height);
  if (c->needs_window_sums) gp_sum_windows(c, p, positions, b);
  for (int64_t block = blocks * part / c->parts; block < blocks * (part + 1) / c->parts; block++) {
    const int64_t filter = block * GP_FILTER_BLOCK,
                  filters = gp_smaller(GP_FILTER_BLOCK, c->op->filters - filter);
    gp_load_filters(c, &p, c->weights + filter * c->words * GP_WORD, filters, b->shorts);
    details.terms = c->filter_terms + filter;
    details.row_factors = c->needs_window_sums ? c->filter_factors + filter : NULL;
    gp_gemm(&p, filters, positions, NULL);
    gp_finish_filters(c, b->block, item, filter, filters, top, height);
  }
}

static int64_t gp_planes(const gp_intconv_plan *c) {
  return c->channel_words * c->phases[GP_Y] * c->phases[GP_X];
}

static void gp_convolve_bands(void *argument, int64_t first, int64_t end) {
  gp_intconv_plan *c = argument;
  gp_intconv_buffers b;
  const gp_buffer buffers[] = {
      {&b.slab, gp_planes(c) * c->plane + GP_PANEL},
      {&b.block, GP_FILTER_BLOCK * gp_block_pitch(c)},
      {&b.window_sums, gp_block_pitch(c)},
      {&b.shorts, gp_takes_shorts(c->form) ? 2 * (GP_FILTER_BLOCK * c->words + GP_LANES) : 0},
      {&b.line, gp_line_words(c)},
  };
  gp_workspace workspace;
  if (!gp_workspace_open(&workspace, buffers, GP_COUNT_OF(buffers))) {
    c->epilogue.is_out_of_memory = true;
    return;
  }
  gp_trace("intconv");
  for (int64_t number = first; number < end; number++) gp_convolve_band(c, &b, number);
  gp_workspace_close(&workspace);
}

/* Returns false if the image does not suit the convolution. */
static bool gp_measure(gp_intconv_plan *c, const gp_shape *image, gp_shape *result) {
  const gp_intconv_parameters *op = c->op;
  const int axes = op->spatial_axes;
  if (image->rank != axes + 2 || image->dims[axes] != op->channels) return false;
  c->items = image->dims[axes + 1];
  c->in[GP_X] = image->dims[0];
  c->in[GP_Y] = axes == 2 ? image->dims[1] : 1;
  for (int axis = GP_Y; axis <= GP_X; axis++) {
    const int64_t extent = (op->size[axis] - 1) * op->dilations[axis] + 1;
    const int64_t slack = c->in[axis] + op->pads_before[axis] + op->pads_after[axis] - extent;
    if (slack < 0) return false;
    c->out[axis] = slack / op->strides[axis] + 1;
    c->phases[axis] = gp_smaller(op->strides[axis], extent);
    c->halo[axis] = (extent - 1) / op->strides[axis];
  }
  c->channel_words = gp_divide_up(op->channels, GP_WORD);
  c->words = op->size[GP_Y] * op->size[GP_X] * c->channel_words;
  c->pitch = c->out[GP_X] + c->halo[GP_X];
  *result = *image;
  result->dims[1] = c->out[GP_Y];
  result->dims[0] = c->out[GP_X];
  result->dims[axes] = op->filters;
  return true;
}

static void gp_plan_bands(gp_intconv_plan *c, int64_t tasks) {
  const int64_t fitting = GP_SLAB_WORDS / gp_planes(c) / c->pitch - c->halo[GP_Y];
  /* A lower band would copy more of the halo than of itself, or be too short for the tiles. */
  const int64_t least = gp_larger(c->halo[GP_Y], 4 * GP_GEMM_PANELS * GP_PANEL / c->pitch);
  c->band = gp_part_size(c->out[GP_Y],
                         gp_larger(gp_smaller(fitting, GP_BAND_POSITIONS / c->pitch), least), 1);
  c->bands = gp_divide_up(c->out[GP_Y], c->band);
  c->plane = gp_odd_lines((c->band + c->halo[GP_Y]) * c->pitch);
  const int64_t wanted = gp_divide_up(tasks, gp_larger(c->items * c->bands, 1));
  c->parts = gp_smaller(wanted, gp_divide_up(c->op->filters, GP_FILTER_BLOCK));
}

static void gp_list_filter_terms(gp_intconv_plan *c) {
  const gp_intconv_parameters *op = c->op;
  const int64_t bytes = c->words * GP_WORD, depth = op->size[GP_Y] * op->size[GP_X] * op->channels;
  c->needs_window_sums = gp_list_weight_factors(&c->zeros, op->filters, c->filter_factors);
  for (int64_t f = 0; f < op->filters; f++) {
    const int32_t centred =
        gp_sum_row(c->weights + f * bytes, bytes) + depth * c->filter_factors[f];
    c->filter_terms[f] = -c->zeros.of_tensor * centred;
  }
}

OrtStatus *GP_EXTERN(gp_run_intconv)(gp_call *call) {
  const gp_intconv_parameters *op = call->kernel->parameters;
  const gp_view *image = gp_operand_in_slot(call, op->slots[GP_TENSOR]);
  const gp_view *weights = gp_operand_in_slot(call, op->slots[GP_WEIGHTS]);
  gp_intconv_plan c = {.op = op, .form = gp_best_dot(call->state, op->has_small_weights)};
  gp_shape shape;
  if (!gp_measure(&c, &image->shape, &shape) ||
      gp_size(&weights->shape) != op->filters * c.words * GP_WORD ||
      !gp_find_zero_points(&c.zeros, call, op->slots, op->weights_were_unsigned, op->filters))
    return gp_refuse(call, "the operands of a ConvInteger do not fit");
  const double products = (double)gp_size(&shape) * c.words * GP_WORD;
  const int64_t tasks = gp_task_count(call, products / GP_INTEGER_SPEEDUP / GP_TASK_PRODUCTS);
  gp_plan_bands(&c, tasks);
  if (gp_planes(&c) * c.plane > INT32_MAX) return gp_refuse(call, "a row of the image is too long");
  ORT_TRY(gp_start_epilogue(call, &c.epilogue, &shape));

  const gp_buffer buffers[] = {{&c.offsets, c.words},
                               {&c.ones, c.words},
                               {&c.filter_terms, op->filters},
                               {&c.filter_factors, op->filters}};
  gp_heap heap;
  if (!gp_heap_open(&heap, buffers, GP_COUNT_OF(buffers))) return gp_out_of_memory(call);
  c.image = (const uint8_t *)image->data;
  c.weights = (const uint8_t *)weights->data;
  memset(c.ones, 1, c.words * GP_WORD);
  gp_list_offsets(&c);
  gp_list_filter_terms(&c);
  OrtStatus *status = gp_run_with_epilogue(
      &c.epilogue, (gp_job){gp_convolve_bands, &c, c.items * c.bands * c.parts, tasks});
  free(heap);
  return status;
}
