/* This checks the shapes of an attention, and picks the algorithm that suits its sizes. */
#include "attention/attention.h"

#include "attention/packed.h"
#include "attention/streamed.h"

enum { GP_QUERY, GP_KEY, GP_VALUE, GP_RESULT };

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

/* Finds the views of the query, the key, the value and the result. */
static OrtStatus *gp_resolve_attention(const gp_call *call, const gp_indices *orders,
                                       gp_view *views) {
  gp_view *product = gp_anchor_result(call);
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
  return NULL;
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

OrtStatus *GP_EXTERN(gp_run_attention)(gp_call *call) {
  gp_operand loads[call->kernel->loads.count];
  gp_attention_plan a = {.call = call, .attention = call->kernel->parameters, .loads = loads};
  gp_view views[GP_RESULT + 1];
  ORT_TRY(gp_resolve_attention(call, a.attention->orders, views));
  const gp_shape *result = &views[GP_RESULT].shape;
  if (gp_size(result) == 0) return NULL;

  gp_take_part(&a.query, &views[GP_QUERY], result->rank);
  gp_take_part(&a.key, &views[GP_KEY], result->rank);
  gp_take_part(&a.value, &views[GP_VALUE], result->rank);
  gp_take_part(&a.result, &views[GP_RESULT], result->rank);
  for (int k = 0; k < call->kernel->loads.count; k++)
    gp_take_part(&loads[k], &call->loads[k], result->rank);
  a.keys = call->stores[0].shape.dims[0];
  a.depth = views[GP_QUERY].shape.dims[0];
  a.width = result->dims[0];
  a.mixed_pitch = gp_round_up(a.width, GP_PANEL);
  a.scores = *result;
  a.scores.dims[0] = a.keys;
  gp_join_shared_heads(&a);
  a.queries = a.scores.dims[1];
  a.heads = gp_size(result) / a.width / a.queries;

  ORT_TRY(gp_should_stream(&a) ? gp_run_streamed(&a) : gp_run_packed(&a));
  return a.is_out_of_memory ? gp_out_of_memory(call) : NULL;
}
