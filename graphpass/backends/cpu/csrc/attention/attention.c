/* This checks the shapes of an attention that is spelled out in ONNX's own ops. */
#include "attention/attention.h"

#include "attention/attend.h"
#include "loops/sweep.h"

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
static OrtStatus *gp_resolve_attention(const gp_call *call, gp_view *views) {
  const gp_attention_parameters *attention = call->kernel->parameters;
  const gp_indices *orders = attention->orders;
  const int64_t repeats = attention->repeats;
  gp_view *product = gp_anchor_result(call);
  *product = (gp_view){.item_bytes = sizeof(float)};
  for (int i = GP_QUERY; i <= GP_VALUE; i++) {
    views[i] = *gp_anchor_operand(call, i);
    if (!gp_transpose(&views[i], orders[i]))
      return gp_refuse(call, "a Transpose has the wrong rank");
    if (i == GP_QUERY || repeats == 1) continue;
    if (views[i].shape.rank != 4) return gp_refuse(call, "shared heads have the wrong rank");
    views[i].shape.dims[2] *= repeats;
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

OrtStatus *GP_EXTERN(gp_run_attention)(gp_call *call) {
  gp_view views[GP_RESULT + 1];
  ORT_TRY(gp_resolve_attention(call, views));
  const gp_attention_extras extras = {.keys = call->stores[0].shape.dims[0]};
  return gp_attend(call, call->kernel->parameters, views, &extras);
}
