/* This picks the algorithm that suits the sizes of an attention. */
#include "attention/packed.h"
#include "attention/streamed.h"

static void gp_split_head_axis(gp_operand *operand, int rank, int64_t inner, int64_t outer) {
  int64_t *strides = operand->strides;
  memmove(strides + 3, strides + 2, (rank - 2) * sizeof *strides);
  strides[2] *= inner;
  strides[3] *= outer;
}

/* Gives the heads that share a key and a value an axis of their own, along which those stay. */
static void gp_split_heads(gp_attention_plan *a) {
  const int64_t repeats = a->attention->repeats;
  const int rank = a->scores.rank++;
  int64_t *dims = a->scores.dims;
  memmove(dims + 3, dims + 2, (rank - 2) * sizeof *dims);
  dims[2] = repeats;
  dims[3] /= repeats;
  gp_split_head_axis(&a->key, rank, 0, 1);
  gp_split_head_axis(&a->value, rank, 0, 1);
  gp_split_head_axis(&a->query, rank, 1, repeats);
  gp_split_head_axis(&a->result, rank, 1, repeats);
  for (int k = 0; k < a->call->kernel->loads.count; k++)
    gp_split_head_axis(&a->loads[k], rank, 1, repeats);
}

/* Heads of one query each that share a key and a value are one head of several queries. */
static void gp_join_shared_heads(gp_attention_plan *a) {
  int64_t *dims = a->scores.dims;
  for (int axis = 2; axis < a->scores.rank && dims[1] == 1; axis++) {
    if (a->key.strides[axis] || a->value.strides[axis]) continue;
    dims[1] = dims[axis];
    dims[axis] = 1;
    a->query.strides[1] = a->query.strides[axis];
    a->result.strides[1] = a->result.strides[axis];
    for (int k = 0; k < a->call->kernel->loads.count; k++)
      a->loads[k].strides[1] = a->loads[k].strides[axis];
  }
}

/* Most masks are a bias, which is added in the pass that finds the largest scores. */
static void gp_find_bias(gp_attention_plan *a) {
  const gp_kernel *kernel = a->call->kernel;
  if (a->extras.is_causal) return;
  if (!a->attention->has_score_ops) {
    a->bias = (gp_operand){(char *)a->extras.key_bias, sizeof(float), {sizeof(float)}};
  } else if (a->attention->biased_factor && kernel->loads.count == 2 && !a->extras.key_bias) {
    const gp_operand *bias = &a->loads[1 - gp_anchor_load(kernel)];
    if (bias->strides[0] == sizeof(float)) a->bias = *bias;
  }
}

/* Any smaller side does not repay the rounding. */
static const gp_product *gp_choose_product(const gp_attention_plan *a) {
  enum { GP_MIN_ROUNDED_TOKENS = 48, GP_MIN_ROUNDED_DEPTH = 32 };
  const gp_product *wanted = a->attention->product;
  if (!gp_is_quantized(wanted) || gp_smaller(a->queries, a->keys) < GP_MIN_ROUNDED_TOKENS ||
      gp_smaller(a->depth, a->width) < GP_MIN_ROUNDED_DEPTH)
    return &GP_EXTERN(gp_float32);
  return wanted->round_columns ? wanted : &GP_EXTERN(gp_int16);
}

static OrtStatus *gp_run_with_weights(gp_attention_plan *a, float largest_weight) {
  *a->has_overflowed = false;
  a->largest_weight = largest_weight;
  ORT_TRY(gp_should_stream(a) ? gp_run_streamed(a) : gp_run_packed(a));
  return a->is_out_of_memory ? gp_out_of_memory(a->call) : NULL;
}

OrtStatus *gp_attend(const gp_call *call, const gp_attention_parameters *attention,
                     const gp_view views[4], const gp_attention_extras *extras) {
  gp_operand loads[call->kernel->loads.count + 1];
  gp_attention_plan a = {.call = call, .attention = attention, .extras = *extras, .loads = loads};
  const gp_shape *result = &views[GP_RESULT].shape;
  if (gp_size(result) == 0) return NULL;

  gp_take_part(&a.query, &views[GP_QUERY], result->rank);
  gp_take_part(&a.key, &views[GP_KEY], result->rank);
  gp_take_part(&a.value, &views[GP_VALUE], result->rank);
  gp_take_part(&a.result, &views[GP_RESULT], result->rank);
  for (int k = 0; k < call->kernel->loads.count; k++)
    gp_take_part(&loads[k], &call->loads[k], result->rank);
  a.keys = extras->keys;
  a.depth = views[GP_QUERY].shape.dims[0];
  a.width = result->dims[0];
  a.mixed_pitch = gp_round_up(a.width, GP_PANEL);
  a.scores = *result;
  a.scores.dims[0] = a.keys;
  if (attention->repeats > 1) {
    gp_trace("attention/shared");
    gp_split_heads(&a);
  }
  /* Joined heads must not be taken for later queries. */
  if (a.scores.dims[1] == 1 && extras->past + 1 >= a.keys) a.extras.is_causal = false;
  if (!a.extras.is_causal) gp_join_shared_heads(&a);
  gp_find_bias(&a);
  a.queries = a.scores.dims[1];
  a.heads = gp_size(result) / a.width / a.queries;

  atomic_bool has_overflowed = false;
  a.has_overflowed = &has_overflowed;
  a.product = gp_choose_product(&a);
  ORT_TRY(gp_run_with_weights(&a, 1));
  if (has_overflowed && gp_rounds(&a)) {
    a.product = &GP_EXTERN(gp_float32);
    ORT_TRY(gp_run_with_weights(&a, 1));
  }
  if (!has_overflowed) return NULL;
  gp_trace("attention/rescaled");
  /* A power of two scales exactly, and this one keeps the sum of the weights under 1. */
  return gp_run_with_weights(&a, ldexpf(0.5f, -ilogbf(a.keys)));
}
