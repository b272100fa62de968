/* Each item of the batch has its own length. Its cache is extended first, and then attended to. */
#include "groupquery/groupquery.h"

#include <math.h>

#include "attention/heads.h"
#include "loops/workspace.h"
#include "rotary/rotate.h"

/* These follow the query, the key and the value. `GP_LAST_KEYS` has each item's length less 1. */
enum { GP_PAST_KEY = 3, GP_PAST_VALUE, GP_LAST_KEYS, GP_TOTAL, GP_COS, GP_SIN, GP_SLOTS };
enum { GP_TASK_FLOATS = 1 << 16 }; /* the elements for which waking a thread pays */

typedef struct {
  const gp_groupquery_parameters *op;
  const gp_view *in[GP_SLOTS];
  gp_view out[GP_VALUE + 1]; /* the result, and the caches of the key and the value */
  int64_t items, queries, width, half;
  int64_t appended; /* the new keys: one for each query, or none in a layer that borrows a cache */
  int64_t past_capacity, capacity;
  bool is_first; /* whether the queries are a prompt that has no past, and may be padded */
  float *turned; /* the queries of one item */
  int64_t item, keys;
  int64_t past; /* the position of the first query */
} gp_cache_plan;

static int64_t gp_keys_of(const gp_cache_plan *g, int64_t item) {
  return ((const int32_t *)g->in[GP_LAST_KEYS]->data)[item] + (int64_t)1;
}

static bool gp_has_dims(const gp_view *view, gp_shape shape) {
  return gp_same_shape(&view->shape, &shape);
}

/* Returns how many rows of the past an item with these keys keeps. */
static int64_t gp_kept_rows(const gp_cache_plan *g, int64_t keys) {
  return g->is_first && g->appended ? 0 : keys - g->appended;
}

/* Returns why the operands do not fit, or NULL. */
static const char *gp_measure(gp_cache_plan *g) {
  const gp_shape *query = &g->in[GP_QUERY]->shape, *past = &g->in[GP_PAST_KEY]->shape;
  const int64_t heads = g->op->heads, shared = g->op->shared_heads;
  if (query->rank != 3 || past->rank != 4) return "the query or the past has the wrong rank";
  g->items = query->dims[2];
  g->queries = query->dims[1];
  g->width = past->dims[0];
  g->past_capacity = past->dims[1];
  g->appended = g->in[GP_KEY] && !gp_size(&g->in[GP_KEY]->shape) ? 0 : g->queries;
  bool fits = query->dims[0] == (g->in[GP_KEY] ? heads : heads + 2 * shared) * g->width;
  for (int k = GP_KEY; k <= GP_VALUE; k++) {
    fits &= !g->in[k] ||
            gp_has_dims(g->in[k], (gp_shape){3, {shared * g->width, g->appended, g->items}});
    fits &= gp_has_dims(g->in[GP_PAST_KEY + k - GP_KEY],
                        (gp_shape){4, {g->width, g->past_capacity, shared, g->items}});
  }
  if (!fits || gp_size(&g->in[GP_LAST_KEYS]->shape) != g->items ||
      gp_size(&g->in[GP_TOTAL]->shape) != 1)
    return "the shapes of a GroupQueryAttention's inputs do not match";

  const int64_t total = *(const int32_t *)g->in[GP_TOTAL]->data;
  g->capacity = gp_larger(total, g->past_capacity);
  g->is_first = g->queries == total;
  int64_t positions = g->queries;
  for (int64_t item = 0; item < g->items; item++) {
    const int64_t keys = gp_keys_of(g, item), past = g->is_first ? 0 : keys - g->queries;
    if (keys < 1 || keys > g->capacity || past < 0 || gp_kept_rows(g, keys) > g->past_capacity)
      return "the length of a sequence does not fit its cache";
    positions = gp_larger(positions, past + g->queries);
  }
  if (!g->op->rotates) return NULL;
  const gp_shape *table = &g->in[GP_COS]->shape;
  g->half = table->dims[0];
  fits = table->rank == 2 && gp_same_shape(table, &g->in[GP_SIN]->shape);
  return fits && 2 * g->half <= g->width && positions <= table->dims[1]
             ? NULL
             : "the cosines and sines do not fit the heads, or end before the sequence does";
}

/* Returns a head of the current item's query, key or value, with a row for each new token. */
static const float *gp_new_rows(const gp_cache_plan *g, int part, int64_t head, int64_t *step) {
  const gp_view *source = g->in[part] ? g->in[part] : g->in[GP_QUERY];
  if (!g->in[part]) head += g->op->heads + (part - GP_KEY) * g->op->shared_heads;
  *step = source->shape.dims[0];
  return (const float *)source->data + g->item * g->queries * *step + head * g->width;
}

static void gp_write_new_rows(const gp_cache_plan *g, int part, int64_t head, float *to) {
  const int64_t turned = part == GP_VALUE ? 0 : 2 * g->half;
  int64_t step;
  const float *from = gp_new_rows(g, part, head, &step);
  for (int64_t row = 0; row < g->queries; row++, from += step, to += g->width) {
    if (turned) {
      const int64_t angles = (g->past + row) * g->half;
      gp_rotate(to, from, (float *)g->in[GP_COS]->data + angles,
                (float *)g->in[GP_SIN]->data + angles, g->half, 0);
    }
    if (turned < g->width) memcpy(to + turned, from + turned, (g->width - turned) * sizeof(float));
  }
}

static float *gp_cached_head(const gp_cache_plan *g, const gp_view *cache, int64_t head) {
  return (float *)cache->data +
         (g->item * g->op->shared_heads + head) * cache->shape.dims[1] * g->width;
}

/* The items of work are the shared heads. */
static void gp_extend_cache(void *argument, int64_t first, int64_t end) {
  const gp_cache_plan *g = argument;
  const int64_t repeats = g->op->heads / g->op->shared_heads, row_bytes = g->width * sizeof(float);
  for (int64_t head = first; head < end; head++) {
    for (int part = GP_KEY; part <= GP_VALUE; part++) {
      const gp_view *past = g->in[GP_PAST_KEY + part - GP_KEY];
      float *present = gp_cached_head(g, &g->out[part], head);
      const int64_t kept = gp_kept_rows(g, g->keys), filled = kept + g->appended;
      if (past->data != g->out[part].data) {
        if (kept) memcpy(present, gp_cached_head(g, past, head), kept * row_bytes);
        memset(present + filled * g->width, 0, (g->capacity - filled) * row_bytes);
      }
      if (g->appended) gp_write_new_rows(g, part, head, present + kept * g->width);
    }
    for (int64_t own = head * repeats; own < (head + 1) * repeats; own++)
      gp_write_new_rows(g, GP_QUERY, own, g->turned + own * g->queries * g->width);
  }
}

static OrtStatus *gp_run_item(const gp_call *call, gp_cache_plan *g) {
  const int64_t heads = g->op->heads, shared = g->op->shared_heads, width = g->width;
  g->keys = gp_keys_of(g, g->item);
  g->past = g->is_first ? 0 : g->keys - g->queries;
  const bool is_in_place = g->in[GP_PAST_KEY]->data == g->out[GP_KEY].data;
  gp_trace(is_in_place ? "groupquery/in-place" : "groupquery/copied");
  const double floats = 2.0 * shared * (is_in_place ? g->queries : g->capacity) * width;
  ORT_TRY(gp_in_parallel(
      call, (gp_job){gp_extend_cache, g, shared, gp_task_count(call, floats / GP_TASK_FLOATS)}));

  gp_view views[GP_RESULT + 1];
  views[GP_QUERY] = gp_heads_view(g->turned, heads, g->queries * width, g->queries, width, width);
  for (int k = GP_KEY; k <= GP_VALUE; k++)
    views[k] = gp_heads_view(gp_cached_head(g, &g->out[k], 0), heads, g->capacity * width, g->keys,
                             width, width);
  views[GP_KEY] = gp_as_key(views[GP_KEY]);
  const float *result = (float *)g->out[0].data + g->item * g->queries * heads * width;
  views[GP_RESULT] = gp_heads_view(result, heads, width, g->queries, heads * width, width);
  const gp_attention_parameters attention = {
      .scale = g->op->scale ? g->op->scale : 1 / sqrtf(width),
      .repeats = heads / shared,
      .product = &GP_EXTERN(gp_float32),
  };
  const gp_attention_extras extras = {.keys = g->keys, .is_causal = true, .past = g->past};
  return gp_attend(call, &attention, views, &extras);
}

OrtStatus *GP_EXTERN(gp_run_groupquery)(gp_call *call) {
  gp_cache_plan g = {.op = call->kernel->parameters};
  for (int k = 0; k < GP_SLOTS; k++) g.in[k] = gp_anchor_operand(call, k);
  const char *problem = gp_measure(&g);
  if (problem) return gp_refuse(call, problem);
  g.out[0].shape = (gp_shape){3, {g.op->heads * g.width, g.queries, g.items}};
  ORT_TRY(gp_allocate_output(call, 0, &g.out[0]));
  for (int k = GP_KEY; k <= GP_VALUE; k++) {
    g.out[k].shape = (gp_shape){4, {g.width, g.capacity, g.op->shared_heads, g.items}};
    ORT_TRY(gp_allocate_update(call, k, &g.out[k], g.in[GP_PAST_KEY + k - GP_KEY]));
  }
  ORT_TRY(gp_allocate_buffers(call, &(gp_buffer){&g.turned, g.op->heads * g.queries * g.width}, 1));
  for (; g.item < g.items; g.item++) ORT_TRY(gp_run_item(call, &g));
  return NULL;
}
