/* softmax(f(query @ key)) @ value, a few rows of scores at a time. The row function is f. */
#pragma once

#include "epilogue.h"
#include "shuffle.h"
#include "tile.h"
#include "transcendental.h"

enum { GP_QUERY, GP_KEY, GP_VALUE, GP_RESULT, GP_QUERY_BLOCK = 24, GP_KEY_BLOCK = 256 };

typedef struct {
  gp_epilogue epilogue;
  gp_view views[4];
  gp_shape scores; /* with the batch axes of the result */
  int64_t queries, keys, depth, width;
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
    int64_t done = 0;
    for (; down == 1 && count == GP_PANEL && done + GP_LANES <= rows; done += GP_LANES)
      for (int64_t c = 0; c < GP_PANEL; c += GP_LANES)
        gp_zip_rows(panels + done * GP_PANEL + c, GP_PANEL, matrix + (first + c) * across + done, across, GP_LANES);
    for (int64_t c = 0; c < count; c++)
      for (int64_t r = done; r < rows; r++) panels[r * GP_PANEL + c] = matrix[(first + c) * across + r * down];
  }
}

/* Leaves exp(score - max) in `weights`, and returns their sum. Both rows end in whole panels. */
static float gp_exponentiate(float *weights, float *scores, int64_t count) {
  const int64_t end = gp_round_up(count, GP_PANEL);
  for (int64_t i = count; i < end; i++) scores[i] = -INFINITY;
  gp_f32 maxima[GP_PANEL_VECTORS], sums = gp_splat(0);
  GP_UNROLLED(v, GP_PANEL_VECTORS) maxima[v] = gp_splat(-INFINITY);
  for (int64_t i = 0; i < end; i += GP_PANEL)
    GP_UNROLLED(v, GP_PANEL_VECTORS) maxima[v] = gp_larger_of(gp_read(scores + i + v * GP_LANES), maxima[v]);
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
static void gp_score(const gp_attending *a, const int64_t *index, int64_t rows, float *products, float *scores,
                     int64_t pitch) {
  const gp_call *call = a->epilogue.call;
  int loads = call->kernel->loads.count, product = gp_load_of_product(call->kernel);
  gp_operand operands[loads + 1];
  for (int k = 0; k <= loads; k++) {
    char *own = (char *)(k == loads ? scores : products);
    operands[k] = (gp_operand){own, sizeof(float), {sizeof(float), pitch * sizeof(float)}};
    if (k == loads || k == product) continue;
    const gp_view *view = &call->loads[k];
    char *row = (char *)gp_matrix(view, index, a->scores.rank) + index[1] * gp_stride(view, 1);
    operands[k] = (gp_operand){row, view->item_bytes, {gp_stride(view, 0), gp_stride(view, 1)}};
  }
  gp_sweep sweep = {call->kernel, {2, {a->keys, rows}}, operands, loads + 1};
  gp_sweep_range(&sweep, 0, a->keys * rows);
}

/* What a task works in. A row of scores is an odd number of cache lines long. */
typedef struct {
  float *key, *value, *weights, *scores, *mixed, *queries;
  int64_t pitch, width;
} gp_attention_room;

/* Computes the block of queries that starts at `index`, against the packed key and value. */
static void gp_attend(const gp_attending *a, const gp_attention_room *room, const int64_t *index) {
  const gp_kernel *kernel = a->epilogue.call->kernel;
  const gp_view *query = &a->views[GP_QUERY], *result = &a->views[GP_RESULT];
  const int64_t rows = gp_smaller(GP_QUERY_BLOCK, a->queries - index[1]), pitch = room->pitch;
  const float *from = gp_matrix(query, index, a->scores.rank) + index[1] * gp_step(query, 1);
  for (int64_t r = 0; r < rows; r++)
    gp_copy_floats(room->queries + r * a->depth, from + r * gp_step(query, 1), gp_step(query, 0), a->depth);
  for (int64_t i = 0; kernel->attention.scale != 1 && i < rows * a->depth; i += GP_LANES)
    gp_write(room->queries + i, gp_read(room->queries + i) * kernel->attention.scale);
  gp_product p = {room->queries, a->depth, room->key, a->depth * GP_PANEL, a->depth, room->weights, pitch};
  gp_multiply(&p, rows, a->keys, room->value);

  float factors[GP_QUERY_BLOCK], *scores = kernel->row ? room->scores : room->weights;
  if (kernel->row) gp_score(a, index, rows, room->weights, scores, pitch);
  for (int64_t r = 0; r < rows; r++) factors[r] = gp_exponentiate(room->weights + r * pitch, scores + r * pitch, a->keys);
  for (int64_t r = 0; r < rows; r++) {
    bool is_zero = a->keys == 0 || (kernel->attention.zeroes_nan && isnan(factors[r]));
    if (is_zero) memset(room->weights + r * pitch, 0, pitch * sizeof(float));
    factors[r] = is_zero ? 1 : 1 / factors[r];
  }

  p = (gp_product){NULL, pitch, NULL, a->keys * GP_PANEL, 0, room->mixed, room->width};
  int64_t done = 0;
  do {
    p.left = room->weights + done, p.right = room->value + done * GP_PANEL, p.accumulates = done > 0;
    p.depth = gp_smaller(GP_KEY_BLOCK, a->keys - done);
    gp_multiply(&p, rows, a->width, p.right + p.depth * GP_PANEL);
  } while ((done += p.depth) < a->keys);

  float *to = gp_matrix(result, index, a->scores.rank) + index[1] * gp_step(result, 1);
  for (int64_t r = 0; r < rows; r++, to += gp_step(result, 1)) {
    float *own = room->mixed + r * room->width;
    for (int64_t i = 0; i < a->width; i += GP_LANES) gp_write(own + i, gp_read(own + i) * factors[r]);
    if (gp_step(result, 0) == 1) gp_copy_floats(to, own, 1, a->width);
    else gp_copy((char *)to, gp_stride(result, 0), (char *)own, sizeof(float), a->width, sizeof(float));
  }
}

static void gp_attention_blocks(void *argument, int64_t first, int64_t end) {
  gp_attending *a = argument;
  const gp_view *key = &a->views[GP_KEY], *value = &a->views[GP_VALUE];
  const int64_t keys = gp_round_up(a->keys, GP_PANEL);
  gp_attention_room room = {.pitch = keys | GP_PANEL, .width = gp_round_up(a->width, GP_PANEL)};
  const int64_t scores = GP_QUERY_BLOCK * room.pitch, mixed = GP_QUERY_BLOCK * room.width;
  const int64_t queries = gp_round_up(GP_QUERY_BLOCK * a->depth, GP_LANES);
  gp_scratch scratch;
  room.key = gp_reserve(&a->epilogue, &scratch, keys * (a->depth + room.width) + 2 * scores + mixed + queries);
  if (!room.key) return;
  room.value = room.key + keys * a->depth, room.weights = room.value + keys * room.width;
  room.scores = room.weights + scores, room.mixed = room.scores + scores, room.queries = room.mixed + mixed;

  gp_shape grid = a->scores;
  grid.dims[0] = 1, grid.dims[1] = gp_divide_up(a->queries, GP_QUERY_BLOCK);
  const float *packed_key = NULL, *packed_value = NULL;
  for (int64_t block = first, index[GP_MAX_RANK]; block < end; block++) {
    gp_locate(index, &grid, block);
    index[1] *= GP_QUERY_BLOCK;
    const float *own_key = gp_matrix(key, index, grid.rank), *own_value = gp_matrix(value, index, grid.rank);
    if (own_key != packed_key) gp_pack_panels(room.key, packed_key = own_key, key, a->depth, a->keys);
    if (own_value != packed_value) gp_pack_panels(room.value, packed_value = own_value, value, a->keys, a->width);
    gp_attend(a, &room, index);
  }
  free(scratch.heap);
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
  for (int i = GP_QUERY; i <= GP_VALUE; i++) views[i].data = gp_operand_of_product(call, i)->data;

  a.scores = views[GP_RESULT].shape;
  a.width = a.scores.dims[0], a.queries = a.scores.dims[1];
  a.scores.dims[0] = a.keys = call->stores[0].shape.dims[0];
  a.depth = views[GP_QUERY].shape.dims[0];
  if (gp_size(&views[GP_RESULT].shape) == 0) return NULL;

  int64_t heads = gp_size(&views[GP_RESULT].shape) / a.width / a.queries;
  double work = (double)heads * gp_larger(a.queries, GP_TILE_ROWS) * a.keys * (a.depth + a.width);
  int64_t blocks = heads * gp_divide_up(a.queries, GP_QUERY_BLOCK);
  ORT_TRY(gp_in_parallel(call, (gp_job){gp_attention_blocks, &a, blocks, gp_task_count(call, work / GP_TASK_PRODUCTS)}));
  return a.epilogue.is_out_of_memory ? gp_refuse(call, "out of memory") : NULL;
}
