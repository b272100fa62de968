/* This checks the shapes of an Attention, extends its cache, and zeroes its wholly masked rows. */
#include "onnxattention/onnxattention.h"

#include <float.h>

#include "attention/heads.h"
#include "loops/sweep.h"
#include "simd/shuffle.h"

enum { GP_MASK = GP_VALUE + 1, GP_PAST_KEY, GP_PAST_VALUE, GP_SLOTS };
enum { GP_WIDTHS, GP_TOKENS, GP_HEADS, GP_ITEMS }; /* the axes of a view of heads */
enum { GP_TASK_FLOATS = 1 << 16 };                 /* the elements for which waking a thread pays */

typedef struct {
  const gp_onnxattention_parameters *op;
  const gp_view *in[GP_SLOTS];
  gp_view views[GP_RESULT + 1];  /* each is [items, heads, tokens, width] */
  gp_view present[GP_VALUE + 1]; /* by the number of the output */
  gp_shape scores;
  int64_t past;
  bool is_causal;
} gp_op_plan;

/* Gives the heads of a token an axis of their own. Returns false if they do not fit. */
static bool gp_view_heads(gp_view *view, const gp_view *operand, int64_t heads) {
  *view = *operand;
  if (!heads) return operand->shape.rank == 4;
  const int64_t *dims = operand->shape.dims, width = dims[0] / heads;
  if (operand->shape.rank != 3 || dims[0] % heads) return false;
  *view = gp_heads_view((float *)operand->data, heads, width, dims[1], dims[0], width);
  view->shape.dims[GP_ITEMS] = dims[2];
  view->strides[GP_ITEMS] = operand->strides[2];
  return true;
}

static bool gp_view_operands(gp_op_plan *p) {
  return gp_view_heads(&p->views[GP_QUERY], p->in[GP_QUERY], p->op->heads) &&
         gp_view_heads(&p->views[GP_KEY], p->in[GP_KEY], p->op->shared_heads) &&
         gp_view_heads(&p->views[GP_VALUE], p->in[GP_VALUE], p->op->shared_heads);
}

static bool gp_measure(gp_op_plan *p) {
  if (!gp_view_operands(p)) return false;
  const gp_shape *query = &p->views[GP_QUERY].shape, *key = &p->views[GP_KEY].shape;
  const gp_shape *value = &p->views[GP_VALUE].shape;
  if (!gp_size(query) || !gp_size(value) || !gp_equal_apart_from(key, value, GP_WIDTHS) ||
      query->dims[GP_WIDTHS] != key->dims[GP_WIDTHS] ||
      query->dims[GP_ITEMS] != key->dims[GP_ITEMS] || query->dims[GP_HEADS] % key->dims[GP_HEADS])
    return false;
  if (p->in[GP_PAST_KEY]) {
    const gp_shape *keys = &p->in[GP_PAST_KEY]->shape, *values = &p->in[GP_PAST_VALUE]->shape;
    if (!gp_equal_apart_from(keys, key, GP_TOKENS) ||
        !gp_equal_apart_from(values, value, GP_TOKENS) ||
        !gp_equal_apart_from(keys, values, GP_WIDTHS))
      return false;
    p->past = keys->dims[GP_TOKENS];
  }
  p->scores = *query;
  p->scores.dims[0] = p->past + key->dims[GP_TOKENS];
  /* In onnxruntime, a single query after a past sees every key. */
  p->is_causal = p->op->is_causal && (query->dims[GP_TOKENS] > 1 || !p->past);
  if (!p->in[GP_MASK]) return true;
  const gp_shape *mask = &p->in[GP_MASK]->shape;
  gp_shape joint = p->scores;
  return mask->rank >= 2 && mask->dims[0] == joint.dims[0] && mask->dims[1] == joint.dims[1] &&
         gp_broadcast_into(&joint, mask) && gp_same_shape(&joint, &p->scores);
}

static float *gp_row(const gp_view *view, int64_t item, int64_t head, int64_t token) {
  return (float *)(view->data + item * gp_stride(view, GP_ITEMS) +
                   head * gp_stride(view, GP_HEADS) + token * gp_stride(view, GP_TOKENS));
}

/* The items of work are the shared heads of the whole batch. */
static void gp_extend_cache(void *argument, int64_t first, int64_t end) {
  const gp_op_plan *p = argument;
  for (int64_t position = first; position < end; position++)
    for (int k = GP_KEY; k <= GP_VALUE; k++) {
      const int64_t *dims = p->views[k].shape.dims, width = dims[GP_WIDTHS];
      const int64_t item = position / dims[GP_HEADS], head = position % dims[GP_HEADS];
      float *to = gp_row(&p->present[k], item, head, 0);
      if (p->past)
        memcpy(to, gp_row(p->in[GP_PAST_KEY + k - GP_KEY], item, head, 0),
               p->past * width * sizeof(float));
      for (int64_t t = 0; t < dims[GP_TOKENS]; t++)
        gp_copy_floats(to + (p->past + t) * width, gp_row(&p->views[k], item, head, t), 1, width);
    }
}

/* Allocates the outputs. With a cache, that then stands for the key and the value. */
static OrtStatus *gp_place_outputs(const gp_call *call, gp_op_plan *p) {
  const int64_t *dims = p->scores.dims, width = p->views[GP_VALUE].shape.dims[GP_WIDTHS];
  gp_view result = {.shape = p->in[GP_QUERY]->shape};
  result.shape.dims[0] = p->op->heads ? p->op->heads * width : width;
  ORT_TRY(gp_allocate_output(call, 0, &result));
  gp_view_heads(&p->views[GP_RESULT], &result, p->op->heads);
  const bool has_cache = call->kernel->outputs.count > 1;
  for (int k = GP_KEY; has_cache && k <= GP_VALUE; k++) {
    p->present[k].shape = p->views[k].shape;
    p->present[k].shape.dims[GP_TOKENS] = dims[0];
    ORT_TRY(gp_allocate_output(call, k, &p->present[k]));
  }
  gp_view_operands(p); /* An operand has moved if it shares its buffer with an output. */
  if (!has_cache) return NULL;
  const gp_shape *keys = &p->present[GP_KEY].shape;
  const int64_t tasks = gp_task_count(call, 2.0 * gp_size(keys) / GP_TASK_FLOATS);
  ORT_TRY(gp_in_parallel(
      call, (gp_job){gp_extend_cache, p, keys->dims[GP_ITEMS] * keys->dims[GP_HEADS], tasks}));
  for (int k = GP_KEY; k <= GP_VALUE; k++) p->views[k] = p->present[k];
  return NULL;
}

/* The last load of a causal kernel says whether a query sees a key. All of its rows lie in one line
 * of flags, each one step before the last. */
static OrtStatus *gp_load_triangle(const gp_call *call, const gp_op_plan *p) {
  const int64_t keys = p->scores.dims[0], queries = p->scores.dims[1];
  char *flags = gp_allocate(call, queries + keys);
  if (!flags) return gp_out_of_memory(call);
  memset(flags, 0, queries + keys);
  memset(flags, 1, queries + (p->is_causal ? p->past : keys));
  call->loads[call->kernel->loads.count - 1] = (gp_view){.data = flags + queries - 1,
                                                         .item_bytes = 1,
                                                         .shape = {2, {keys, queries}},
                                                         .strides = {1, -1}};
  return NULL;
}

static OrtStatus *gp_attend_heads(const gp_call *call, const gp_op_plan *p) {
  const int64_t heads = p->scores.dims[GP_HEADS], depth = p->views[GP_QUERY].shape.dims[GP_WIDTHS];
  const gp_attention_parameters attention = {
      .scale = p->op->scale ? p->op->scale : 1 / sqrtf(depth),
      .has_score_ops = p->op->has_score_ops,
      .is_monotone = true,
      .biased_factor = p->op->only_adds_mask,
      .repeats = heads / p->views[GP_KEY].shape.dims[GP_HEADS],
      .product = p->op->product,
  };
  gp_view views[GP_RESULT + 1];
  memcpy(views, p->views, sizeof views);
  views[GP_KEY].shape.dims[GP_HEADS] = views[GP_VALUE].shape.dims[GP_HEADS] = heads;
  for (int k = GP_KEY; k <= GP_VALUE; k++)
    views[k].strides[GP_HEADS] = gp_stride(&p->views[k], GP_HEADS);
  views[GP_KEY] = gp_as_key(views[GP_KEY]);
  return gp_attend(call, &attention, views, &(gp_attention_extras){.keys = p->scores.dims[0]});
}

/* The search starts at `*seen`, the key that the query before saw, which mostly ends it. */
static bool gp_sees_a_key(const gp_op_plan *p, const void *row, int64_t query, int64_t *seen) {
  int64_t keys = p->scores.dims[0];
  if (p->is_causal) keys = gp_smaller(keys, p->past + query + 1);
  for (int64_t n = 0, key = *seen; n < keys; n++, key++) {
    if (key >= keys) key = 0;
    const bool is_hidden = p->in[GP_MASK]->item_bytes == 1 ? !((const char *)row)[key]
                                                           : ((const float *)row)[key] <= -FLT_MAX;
    if (is_hidden) continue;
    *seen = key;
    return true;
  }
  return false;
}

/* Gives weights of 0 to a query of one head. `like` is another that has them already, or -1. */
static void gp_zero_weights(const gp_op_plan *p, int64_t item, int64_t head, int64_t query,
                            int64_t like) {
  const gp_view *values = &p->views[GP_VALUE], *results = &p->views[GP_RESULT];
  const int64_t *dims = values->shape.dims, width = dims[GP_WIDTHS];
  float *result = gp_row(results, item, head, query);
  if (like >= 0) return gp_copy_floats(result, gp_row(results, item, head, like), 1, width);
  memset(result, 0, width * sizeof(float));
  /* A value that is not finite still makes a NaN. */
  for (int64_t key = 0; key < dims[GP_TOKENS]; key++) {
    const float *value =
        gp_row(values, item, head * dims[GP_HEADS] / p->scores.dims[GP_HEADS], key);
    int64_t i = 0;
    for (; i + GP_LANES <= width; i += GP_LANES)
      gp_write(result + i, gp_read(result + i) + gp_read(value + i) * 0);
    for (; i < width; i++) result[i] += value[i] * 0;
  }
}

/* onnxruntime gives no weight to any key where the masks hide all of them. */
static void gp_zero_masked_rows(const gp_op_plan *p) {
  const gp_view *mask = p->in[GP_MASK];
  const int64_t *dims = p->scores.dims, sharing = gp_stride(mask, GP_HEADS) ? 1 : dims[GP_HEADS];
  for (int64_t item = 0; item < dims[GP_ITEMS]; item++)
    for (int64_t first = 0; first < dims[GP_HEADS]; first += sharing)
      for (int64_t query = 0, seen = 0, like = -1; query < dims[GP_TOKENS]; query++) {
        if (gp_sees_a_key(p, gp_row(mask, item, first, query), query, &seen)) continue;
        for (int64_t head = first; head < first + sharing; head++)
          gp_zero_weights(p, item, head, query, like);
        like = query;
      }
}

OrtStatus *GP_EXTERN(gp_run_onnxattention)(gp_call *call) {
  gp_op_plan p = {.op = call->kernel->parameters};
  for (int k = 0; k < GP_SLOTS; k++) p.in[k] = gp_anchor_operand(call, k);
  if (!gp_measure(&p)) return gp_refuse(call, "the operands of an Attention do not fit");
  *gp_anchor_result(call) = (gp_view){.item_bytes = sizeof(float), .shape = p.scores};
  ORT_TRY(gp_resolve(call));
  ORT_TRY(gp_place_outputs(call, &p));
  gp_trace(call->kernel->outputs.count > 1 ? "onnxattention/cached" : "onnxattention/plain");
  if (p.op->is_causal) ORT_TRY(gp_load_triangle(call, &p));
  ORT_TRY(gp_attend_heads(call, &p));
  if (p.in[GP_MASK]) gp_zero_masked_rows(&p);
  return NULL;
}
