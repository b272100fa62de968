/* softmax(f(query @ key)) @ value, a few rows of scores at a time. The row function is f. */
#pragma once

#include "epilogue.h"
#include "tile.h"
#include "transcendental.h"

enum { GP_QUERY, GP_KEY, GP_VALUE, GP_RESULT, GP_QUERY_BLOCK = 32, GP_KEY_BLOCK = 256 };

typedef struct {
  gp_epilogue epilogue;
  gp_view views[4];
  gp_shape scores; /* with the batch axes of the result */
  int64_t queries, keys, depth, width, task_queries;
} gp_attending;

static float *gp_matrix(const gp_view *view, const int64_t *index, int rank) {
  char *address = view->data;
  for (int axis = 2; axis < rank; axis++) address += index[axis] * gp_stride(view, axis);
  return (float *)address;
}

static int64_t gp_step(const gp_view *view, int axis) { return gp_stride(view, axis) / sizeof(float); }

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
    for (int64_t c = 0; c < count; c++)
      gp_copy((char *)(panels + c), GP_PANEL * sizeof(float), (char *)(matrix + (first + c) * across),
              down * sizeof(float), rows, sizeof(float));
  }
}

/* Leaves exp(score - max) in `weights`, and returns their sum. Both rows end in whole vectors. */
static float gp_exponentiate(float *weights, float *scores, int64_t count) {
  int64_t end = gp_round_up(count, GP_LANES);
  for (int64_t i = count; i < end; i++) scores[i] = -INFINITY;
  gp_f32 maxima = gp_splat(-INFINITY), sums = gp_splat(0);
  for (int64_t i = 0; i < end; i += GP_LANES) maxima = gp_larger_of(gp_read(scores + i), maxima);
  float max = gp_max_of_lanes(maxima);
  for (int64_t i = 0; i < end; i += GP_LANES) {
    gp_f32 weight = gp_exp_of_nonpositive(gp_read(scores + i) - max);
    gp_write(weights + i, weight);
    sums += weight;
  }
  return gp_sum_of_lanes(sums);
}

/* Applies f to one row of products. `index` is where the row starts among the scores. */
static void gp_score(const gp_attending *a, const int64_t *index, float *products, float *scores) {
  const gp_call *call = a->epilogue.call;
  int loads = call->kernel->loads.count, product = gp_load_of_product(call->kernel);
  gp_operand operands[loads + 1];
  for (int k = 0; k <= loads; k++) {
    operands[k] = (gp_operand){(char *)(k == loads ? scores : products), sizeof(float), {sizeof(float)}};
    if (k == loads || k == product) continue;
    const gp_view *view = &call->loads[k];
    char *row = (char *)gp_matrix(view, index, a->scores.rank) + index[1] * gp_stride(view, 1);
    operands[k] = (gp_operand){row, view->item_bytes, {gp_stride(view, 0)}};
  }
  gp_sweep sweep = {call->kernel, {1, {a->keys}}, operands, loads + 1};
  gp_sweep_range(&sweep, 0, a->keys);
}

static void gp_attention_task(void *argument, size_t task) {
  gp_attending *a = argument;
  const gp_kernel *kernel = a->epilogue.call->kernel;
  const gp_view *query = &a->views[GP_QUERY], *result = &a->views[GP_RESULT];
  int rank = a->scores.rank;
  gp_shape grid = a->scores;
  grid.dims[0] = 1, grid.dims[1] = gp_divide_up(a->queries, a->task_queries);
  int64_t index[GP_MAX_RANK];
  gp_locate(index, &grid, task);
  int64_t first = index[1] * a->task_queries, end = gp_smaller(first + a->task_queries, a->queries);

  int64_t keys = gp_round_up(a->keys, GP_PANEL), width = gp_round_up(a->width, GP_PANEL);
  int64_t pitch = keys | GP_PANEL; /* an odd number of cache lines */
  int64_t block_size = GP_QUERY_BLOCK * (pitch + width + a->depth);
  float *key = gp_scratch(&a->epilogue, keys * (a->depth + width + 1) + block_size);
  if (!key) return;
  float *value = key + keys * a->depth, *scores = value + keys * width, *weights = scores + keys;
  float *mixed = weights + GP_QUERY_BLOCK * pitch, *queries = mixed + GP_QUERY_BLOCK * width;
  gp_pack_panels(key, gp_matrix(&a->views[GP_KEY], index, rank), &a->views[GP_KEY], a->depth, a->keys);
  gp_pack_panels(value, gp_matrix(&a->views[GP_VALUE], index, rank), &a->views[GP_VALUE], a->keys, a->width);

  for (int64_t row = first, rows; row < end; row += rows) {
    rows = gp_smaller(GP_QUERY_BLOCK, end - row);
    const float *from = gp_matrix(query, index, rank) + row * gp_step(query, 1);
    for (int64_t r = 0; r < rows; r++)
      gp_copy_floats(queries + r * a->depth, from + r * gp_step(query, 1), gp_step(query, 0), a->depth);
    gp_product p = {queries, a->depth, key, a->depth * GP_PANEL, NULL, a->depth, weights, pitch};
    p.prefetch = (const char *)key;
    gp_multiply(&p, rows, a->keys);

    float factors[GP_QUERY_BLOCK];
    for (int64_t r = 0; r < rows; r++) {
      float *own = weights + r * pitch;
      index[1] = row + r;
      if (kernel->row) gp_score(a, index, own, scores);
      float sum = gp_exponentiate(own, kernel->row ? scores : own, a->keys);
      bool is_zero = a->keys == 0 || (kernel->attention.zeroes_nan && sum != sum);
      if (is_zero) memset(own, 0, keys * sizeof(float));
      factors[r] = is_zero ? 1 : 1 / sum;
    }

    p = (gp_product){weights, pitch, value, a->keys * GP_PANEL, NULL, 0, mixed, width};
    p.prefetch = (const char *)value;
    int64_t done = 0;
    do {
      p.left = weights + done, p.right = value + done * GP_PANEL, p.accumulates = done > 0;
      p.depth = gp_smaller(GP_KEY_BLOCK, a->keys - done);
      gp_multiply(&p, rows, a->width);
    } while ((done += p.depth) < a->keys);

    for (int64_t r = 0; r < rows; r++) {
      float *own = mixed + r * width, *to = gp_matrix(result, index, rank) + (row + r) * gp_step(result, 1);
      for (int64_t i = 0; i < a->width; i += GP_LANES) gp_write(own + i, gp_read(own + i) * factors[r]);
      if (gp_step(result, 0) == 1) gp_copy_floats(to, own, 1, a->width);
      else gp_copy((char *)to, gp_stride(result, 0), (char *)own, sizeof(float), a->width, sizeof(float));
    }
  }
  free(key);
}

/* The shape of left @ right. Returns false if they do not fit. */
static bool gp_product_shape(gp_shape *shape, const gp_shape *left, const gp_shape *right) {
  if (left->rank < 2 || right->rank < 2 || left->dims[0] != right->dims[1]) return false;
  gp_shape other = *right;
  *shape = *left;
  shape->dims[0] = right->dims[0], other.dims[1] = left->dims[1];
  return gp_broadcast_into(shape, &other);
}

/* Allocates the output, which is the result transposed, and leaves a view of the result in it. */
static OrtStatus *gp_place_result(const gp_call *call, gp_view *result, gp_indices order) {
  int inverse[GP_MAX_RANK];
  if (!gp_transpose(result, order)) return gp_refuse(call, "a Transpose has the wrong rank");
  ORT_TRY(gp_allocate_output(call, 0, result));
  for (int i = 0; i < order.count; i++) inverse[order.items[i]] = i;
  gp_transpose(result, (gp_indices){order.count, inverse});
  return NULL;
}

OrtStatus *GP_EXTERN(gp_run_attention)(gp_call *call) {
  const gp_indices *orders = call->kernel->attention.orders;
  gp_attending a = {.epilogue.call = call};
  gp_view *views = a.views, *product = &call->inputs[call->kernel->inputs.count];
  *product = (gp_view){.item_bytes = sizeof(float)};
  for (int i = GP_QUERY; i <= GP_VALUE; i++) {
    views[i] = *gp_operand_of_product(call, i);
    if (!gp_transpose(&views[i], orders[i])) return gp_refuse(call, "a Transpose has the wrong rank");
  }
  if (!gp_product_shape(&product->shape, &views[GP_QUERY].shape, &views[GP_KEY].shape))
    return gp_refuse(call, "the query and the key do not fit");
  ORT_TRY(gp_resolve(call));
  if (!gp_product_shape(&views[GP_RESULT].shape, &call->stores[0].shape, &views[GP_VALUE].shape))
    return gp_refuse(call, "the scores and the value do not fit");
  ORT_TRY(gp_place_result(call, &views[GP_RESULT], orders[GP_RESULT]));

  a.scores = views[GP_RESULT].shape;
  a.width = a.scores.dims[0], a.queries = a.scores.dims[1];
  a.scores.dims[0] = a.keys = call->stores[0].shape.dims[0];
  a.depth = views[GP_QUERY].shape.dims[0];
  if (gp_size(&views[GP_RESULT].shape) == 0) return NULL;

  int64_t heads = gp_size(&views[GP_RESULT].shape) / a.width / a.queries;
  double work = (double)heads * gp_larger(a.queries, GP_TILE_ROWS) * a.keys * (a.depth + a.width);
  int64_t wanted = gp_task_count(call, work / GP_TASK_PRODUCTS);
  a.task_queries = gp_round_up(gp_divide_up(a.queries, gp_divide_up(wanted, heads)), GP_QUERY_BLOCK);
  int64_t tasks = heads * gp_divide_up(a.queries, a.task_queries);
  if (wanted > 1) ORT_TRY(gp_in_parallel(call, gp_attention_task, tasks, &a));
  else for (int64_t task = 0; task < tasks; task++) gp_attention_task(&a, task);
  return a.epilogue.is_out_of_memory ? gp_refuse(call, "out of memory") : NULL;
}
