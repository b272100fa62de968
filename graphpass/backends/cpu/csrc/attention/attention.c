/* A task packs the key and the value of a head into panels, and then takes a block of queries at a
 * time through both products. So only that block's rows of scores are ever in memory. */
#include "attention/attention.h"

#include <stdatomic.h>

#include "gemm/gemm.h"
#include "loops/sweep.h"
#include "loops/workspace.h"
#include "simd/shuffle.h"
#include "simd/transcendental.h"

enum { GP_QUERY, GP_KEY, GP_VALUE, GP_RESULT };
enum { GP_QUERY_BLOCK = 24, GP_KEY_SLICE = 256 };

_Static_assert(GP_QUERY_BLOCK % GP_GEMM_ROWS == 0, "a block of queries is whole tiles");

typedef struct {
  const gp_call *call;
  const gp_attention_parameters *attention;
  atomic_bool is_out_of_memory;
  gp_view views[4];
  gp_shape scores; /* with the batch axes of the result */
  int64_t queries, keys, depth, width;
} gp_attention_plan;

/* These are the buffers in a task's workspace. */
typedef struct {
  float *key, *value, *weights, *scores, *mixed, *queries;
  int64_t pitch; /* of the weights and the scores */
  int64_t width; /* of the mixed values */
} gp_attention_buffers;

static float *gp_matrix(const gp_view *view, const int64_t *index, int rank) {
  char *address = view->data;
  for (int axis = 2; axis < rank; axis++) address += index[axis] * gp_stride(view, axis);
  return (float *)address;
}

static int64_t gp_step(const gp_view *view, int axis) {
  return gp_stride(view, axis) / sizeof(float);
}

static void gp_pack_panels(float *panels, const float *matrix, const gp_view *view, int64_t rows,
                           int64_t columns) {
  int64_t down = gp_step(view, 1), across = gp_step(view, 0);
  for (int64_t first = 0; first < columns; first += GP_PANEL, panels += rows * GP_PANEL) {
    int64_t count = gp_smaller(GP_PANEL, columns - first);
    if (count < GP_PANEL) memset(panels, 0, rows * GP_PANEL * sizeof(float));
    if (across == 1 && count == GP_PANEL) {
      for (int64_t r = 0; r < rows; r++)
        memcpy(panels + r * GP_PANEL, matrix + r * down + first, GP_PANEL * sizeof(float));
      continue;
    }
    int64_t done = 0;
    for (; down == 1 && count == GP_PANEL && done + GP_LANES <= rows; done += GP_LANES)
      for (int64_t c = 0; c < GP_PANEL; c += GP_LANES)
        gp_zip_rows(panels + done * GP_PANEL + c, GP_PANEL, matrix + (first + c) * across + done,
                    across, GP_LANES);
    for (int64_t c = 0; c < count; c++)
      for (int64_t r = done; r < rows; r++)
        panels[r * GP_PANEL + c] = matrix[(first + c) * across + r * down];
  }
}

/* Leaves exp(score - max) in `weights`, and returns their sum. Both rows end in whole panels. */
static float gp_exponentiate(float *weights, float *scores, int64_t count) {
  const int64_t end = gp_round_up(count, GP_PANEL);
  for (int64_t i = count; i < end; i++) scores[i] = -INFINITY;
  gp_f32 maxima[GP_PANEL_VECTORS], sums = gp_splat(0);
  GP_UNROLLED(v, GP_PANEL_VECTORS) maxima[v] = gp_splat(-INFINITY);
  for (int64_t i = 0; i < end; i += GP_PANEL)
    GP_UNROLLED(v, GP_PANEL_VECTORS)
      maxima[v] = gp_larger_of(gp_read(scores + i + v * GP_LANES), maxima[v]);
  GP_UNROLLED(v, GP_PANEL_VECTORS) maxima[0] = gp_larger_of(maxima[v], maxima[0]);
  const gp_f32 max = gp_max_of_lanes(maxima[0]);
  for (int64_t i = 0; i < end; i += GP_LANES) {
    gp_f32 weight = gp_exp_of_nonpositive(gp_read(scores + i) - max);
    gp_write(weights + i, weight);
    sums += weight;
  }
  return gp_sum_of_lanes(sums)[0];
}

/* Applies f to some rows of products. `index` is where they start among the scores. */
static void gp_score(const gp_attention_plan *a, const int64_t *index, int64_t rows,
                     float *products, float *scores, int64_t pitch) {
  const gp_call *call = a->call;
  int loads = call->kernel->loads.count, anchor = gp_anchor_load(call->kernel);
  gp_operand operands[loads + 1];
  for (int k = 0; k <= loads; k++) {
    char *own = (char *)(k == loads ? scores : products);
    operands[k] = (gp_operand){.data = own,
                               .item_bytes = sizeof(float),
                               .strides = {sizeof(float), pitch * sizeof(float)}};
    if (k == loads || k == anchor) continue;
    const gp_view *view = &call->loads[k];
    char *row = (char *)gp_matrix(view, index, a->scores.rank) + index[1] * gp_stride(view, 1);
    operands[k] = (gp_operand){.data = row,
                               .item_bytes = view->item_bytes,
                               .strides = {gp_stride(view, 0), gp_stride(view, 1)}};
  }
  gp_sweep sweep = {
      .kernel = call->kernel,
      .shape = {.rank = 2, .dims = {a->keys, rows}},
      .operands = operands,
      .count = loads + 1,
  };
  gp_sweep_range(&sweep, 0, a->keys * rows);
}

/* Computes the block of queries that starts at `index`, against the packed key and value. */
static void gp_attend(const gp_attention_plan *a, const gp_attention_buffers *buffers,
                      const int64_t *index) {
  const gp_attention_parameters *attention = a->attention;
  const gp_view *query = &a->views[GP_QUERY], *result = &a->views[GP_RESULT];
  const int64_t rows = gp_smaller(GP_QUERY_BLOCK, a->queries - index[1]), pitch = buffers->pitch;
  const float *from = gp_matrix(query, index, a->scores.rank) + index[1] * gp_step(query, 1);
  for (int64_t r = 0; r < rows; r++)
    gp_copy_floats(buffers->queries + r * a->depth, from + r * gp_step(query, 1), gp_step(query, 0),
                   a->depth);
  for (int64_t i = 0; attention->scale != 1 && i < rows * a->depth; i += GP_LANES)
    gp_write(buffers->queries + i, gp_read(buffers->queries + i) * attention->scale);
  gp_gemm_args scoring = {
      .left = buffers->queries,
      .left_stride = a->depth,
      .right = buffers->key,
      .panel_stride = a->depth * GP_PANEL,
      .depth = a->depth,
      .result = buffers->weights,
      .result_stride = pitch,
  };
  gp_gemm(&scoring, rows, a->keys, buffers->value);

  float factors[GP_QUERY_BLOCK],
      *scores = attention->has_score_ops ? buffers->scores : buffers->weights;
  if (attention->has_score_ops) gp_score(a, index, rows, buffers->weights, scores, pitch);
  for (int64_t r = 0; r < rows; r++)
    factors[r] = gp_exponentiate(buffers->weights + r * pitch, scores + r * pitch, a->keys);
  for (int64_t r = 0; r < rows; r++) {
    bool is_zero = a->keys == 0 || (attention->zeroes_nan && isnan(factors[r]));
    if (is_zero) memset(buffers->weights + r * pitch, 0, pitch * sizeof(float));
    factors[r] = is_zero ? 1 : 1 / factors[r];
  }

  gp_gemm_args mixing = {
      .left_stride = pitch,
      .panel_stride = a->keys * GP_PANEL,
      .result = buffers->mixed,
      .result_stride = buffers->width,
  };
  int64_t done = 0;
  do { /* Without keys, it runs once to write the zeros. */
    mixing.left = buffers->weights + done;
    mixing.right = buffers->value + done * GP_PANEL;
    mixing.depth = gp_smaller(GP_KEY_SLICE, a->keys - done);
    mixing.accumulates = done > 0;
    gp_gemm(&mixing, rows, a->width, mixing.right + mixing.depth * GP_PANEL);
    done += mixing.depth;
  } while (done < a->keys);

  float *to = gp_matrix(result, index, a->scores.rank) + index[1] * gp_step(result, 1);
  for (int64_t r = 0; r < rows; r++, to += gp_step(result, 1)) {
    float *own = buffers->mixed + r * buffers->width;
    for (int64_t i = 0; i < a->width; i += GP_LANES)
      gp_write(own + i, gp_read(own + i) * factors[r]);
    if (gp_step(result, 0) == 1) gp_copy_floats(to, own, 1, a->width);
    else
      gp_copy((char *)to, gp_stride(result, 0), (char *)own, sizeof(float), a->width,
              sizeof(float));
  }
}

static void gp_attention_blocks(void *argument, int64_t first, int64_t end) {
  gp_attention_plan *a = argument;
  const gp_view *key = &a->views[GP_KEY], *value = &a->views[GP_VALUE];
  const int64_t keys = gp_round_up(a->keys, GP_PANEL);
  gp_attention_buffers buffers = {.pitch = gp_odd_lines(keys),
                                  .width = gp_round_up(a->width, GP_PANEL)};
  const gp_buffer sizes[] = {
      {.pointer = &buffers.key, .floats = keys * a->depth},
      {.pointer = &buffers.value, .floats = keys * buffers.width},
      {.pointer = &buffers.weights, .floats = GP_QUERY_BLOCK * buffers.pitch},
      {.pointer = &buffers.scores, .floats = GP_QUERY_BLOCK * buffers.pitch},
      {.pointer = &buffers.mixed, .floats = GP_QUERY_BLOCK * buffers.width},
      {.pointer = &buffers.queries, .floats = gp_round_up(GP_QUERY_BLOCK * a->depth, GP_LANES)},
  };
  gp_workspace workspace;
  if (!gp_workspace_open(&workspace, sizes, GP_COUNT_OF(sizes))) {
    a->is_out_of_memory = true;
    return;
  }
  gp_trace(a->attention->has_score_ops ? "attention/scored" : "attention/plain");

  gp_shape grid = a->scores;
  grid.dims[0] = 1;
  grid.dims[1] = gp_divide_up(a->queries, GP_QUERY_BLOCK);
  const float *packed_key = NULL, *packed_value = NULL;
  for (int64_t block = first, index[GP_MAX_RANK]; block < end; block++) {
    gp_locate(index, &grid, block);
    index[1] *= GP_QUERY_BLOCK;
    const float *own_key = gp_matrix(key, index, grid.rank);
    const float *own_value = gp_matrix(value, index, grid.rank);
    if (own_key != packed_key) gp_pack_panels(buffers.key, own_key, key, a->depth, a->keys);
    if (own_value != packed_value)
      gp_pack_panels(buffers.value, own_value, value, a->keys, a->width);
    packed_key = own_key;
    packed_value = own_value;
    gp_attend(a, &buffers, index);
  }
  gp_workspace_close(&workspace);
}

/* Finds the shape of left @ right. Returns false if they do not fit. */
static bool gp_product_shape(gp_shape *shape, const gp_shape *left, const gp_shape *right) {
  if (left->rank < 2 || right->rank < 2 || left->dims[0] != right->dims[1]) return false;
  gp_shape other = *right;
  *shape = *left;
  shape->dims[0] = right->dims[0];
  other.dims[1] = left->dims[1];
  return gp_broadcast_into(shape, &other);
}

/* Allocates the output, which is the result transposed, and leaves a view of the result in it. */
static OrtStatus *gp_place_result(const gp_call *call, gp_view *result, gp_indices order) {
  int inverse[GP_MAX_RANK];
  if (!gp_transpose(result, order)) return gp_refuse(call, "a Transpose has the wrong rank");
  ORT_TRY(gp_allocate_output(call, 0, result));
  for (int i = 0; i < order.count; i++) inverse[order.items[i]] = i;
  gp_transpose(result, (gp_indices){.count = order.count, .items = inverse});
  return NULL;
}

OrtStatus *GP_EXTERN(gp_run_attention)(gp_call *call) {
  gp_attention_plan a = {.call = call, .attention = call->kernel->parameters};
  const gp_indices *orders = a.attention->orders;
  gp_view *views = a.views, *product = gp_anchor_result(call);
  *product = (gp_view){.item_bytes = sizeof(float)};
  for (int i = GP_QUERY; i <= GP_VALUE; i++) {
    views[i] = *gp_anchor_operand(call, i);
    if (!gp_transpose(&views[i], orders[i]))
      return gp_refuse(call, "a Transpose has the wrong rank");
  }
  if (!gp_product_shape(&product->shape, &views[GP_QUERY].shape, &views[GP_KEY].shape))
    return gp_refuse(call, "the query and the key do not fit");
  ORT_TRY(gp_resolve(call));
  if (!gp_product_shape(&views[GP_RESULT].shape, &call->stores[0].shape, &views[GP_VALUE].shape))
    return gp_refuse(call, "the scores and the value do not fit");
  ORT_TRY(gp_place_result(call, &views[GP_RESULT], orders[GP_RESULT]));
  /* An operand has moved if it shares its buffer with the output. */
  for (int i = GP_QUERY; i <= GP_VALUE; i++) views[i].data = gp_anchor_operand(call, i)->data;

  a.scores = views[GP_RESULT].shape;
  a.width = a.scores.dims[0];
  a.queries = a.scores.dims[1];
  a.keys = call->stores[0].shape.dims[0];
  a.scores.dims[0] = a.keys;
  a.depth = views[GP_QUERY].shape.dims[0];
  if (gp_size(&views[GP_RESULT].shape) == 0) return NULL;

  int64_t heads = gp_size(&views[GP_RESULT].shape) / a.width / a.queries;
  double work = (double)heads * gp_larger(a.queries, GP_GEMM_ROWS) * a.keys * (a.depth + a.width);
  int64_t blocks = heads * gp_divide_up(a.queries, GP_QUERY_BLOCK);
  int64_t tasks = gp_task_count(call, work / GP_TASK_PRODUCTS);
  gp_job job = {.run = gp_attention_blocks, .argument = &a, .items = blocks, .tasks = tasks};
  ORT_TRY(gp_in_parallel(call, job));
  return a.is_out_of_memory ? gp_out_of_memory(call) : NULL;
}
