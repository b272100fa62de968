/* This checks the shapes of a MultiHeadAttention, and adds its bias to copies of the operands. */
#include "multihead/multihead.h"

#include "attention/items.h"
#include "loops/workspace.h"

enum { GP_BIAS = GP_VALUE + 1, GP_MASK };

static bool gp_measure_items(gp_items *items, const gp_view *const *operands) {
  const gp_shape *query = &operands[GP_QUERY]->shape, *key = &operands[GP_KEY]->shape;
  const gp_shape *value = &operands[GP_VALUE]->shape;
  if (query->rank != 3 || !gp_equal_apart_from(query, key, 1) ||
      !gp_equal_apart_from(key, value, 0))
    return false;
  /* onnxruntime cuts only a tensor with tokens into heads. */
  if ((query->dims[0] % items->heads && gp_size(query) + gp_size(key)) ||
      (value->dims[0] % items->heads && gp_size(value)))
    return false;
  items->count = query->dims[2];
  items->queries = query->dims[1];
  items->keys = key->dims[1];
  items->depth = query->dims[0] / items->heads;
  items->width = value->dims[0] / items->heads;
  items->pitches[GP_QUERY] = items->pitches[GP_KEY] = query->dims[0];
  items->pitches[GP_VALUE] = items->pitches[GP_RESULT] = value->dims[0];
  const gp_view *bias = operands[GP_BIAS];
  return (!bias || gp_size(&bias->shape) == 2 * query->dims[0] + value->dims[0]) &&
         (!items->mask || gp_mask_fits(&items->mask->shape, items->count, items->keys));
}

static void gp_add_bias(float *to, const gp_view *operand, const float *bias) {
  const int64_t hidden = operand->shape.dims[0], size = gp_size(&operand->shape);
  const float *from = (const float *)operand->data;
  for (int64_t row = 0; row < size; row += hidden) {
    int64_t i = 0;
    for (; i + GP_LANES <= hidden; i += GP_LANES)
      gp_write(to + row + i, gp_read(from + row + i) + gp_read(bias + i));
    for (; i < hidden; i++) to[row + i] = from[row + i] + bias[i];
  }
}

/* The copies come from onnxruntime's arena, since malloc would map large ones anew in each call. */
static OrtStatus *gp_attend_biased(const gp_call *call, const gp_attention_parameters *attention,
                                   gp_items *items, const gp_view *const *operands) {
  gp_trace("multihead/biased");
  float *copies[GP_VALUE + 1];
  gp_buffer buffers[GP_VALUE + 1];
  for (int k = GP_QUERY; k <= GP_VALUE; k++)
    buffers[k] = (gp_buffer){&copies[k], gp_size(&operands[k]->shape)};
  OrtAllocator *allocator;
  ORT_TRY(gp_open_allocator(call, &allocator));
  const size_t bytes = gp_total_bytes(buffers, GP_COUNT_OF(buffers));
  void *memory = GP_GUARDS_BUFFERS ? malloc(bytes) : allocator->Alloc(allocator, bytes);
  OrtStatus *status;
  if (gp_lay_out(memory, buffers, GP_COUNT_OF(buffers))) {
    const float *bias = (const float *)operands[GP_BIAS]->data;
    for (int k = GP_QUERY; k <= GP_VALUE; k++) {
      gp_add_bias(copies[k], operands[k], bias + k * items->pitches[GP_QUERY]);
      items->data[k] = copies[k];
    }
    status = gp_attend_items(call, attention, items);
  } else {
    status = gp_out_of_memory(call);
  }
  if (GP_GUARDS_BUFFERS) free(memory);
  else if (memory) allocator->Free(allocator, memory);
  call->api->ReleaseAllocator(allocator);
  return status;
}

OrtStatus *GP_EXTERN(gp_run_multihead)(gp_call *call) {
  const gp_multihead_parameters *p = call->kernel->parameters;
  const gp_view *operands[GP_MASK + 1];
  for (int k = 0; k <= GP_MASK; k++) operands[k] = gp_anchor_operand(call, k);
  gp_items items = {.heads = p->heads, .mask = operands[GP_MASK], .masked_score = p->masked_score};
  if (!gp_measure_items(&items, operands))
    return gp_refuse(call, "the operands of a MultiHeadAttention do not fit");
  gp_view result = {.shape = operands[GP_QUERY]->shape};
  result.shape.dims[0] = items.pitches[GP_RESULT];
  ORT_TRY(gp_allocate_output(call, 0, &result));
  items.data[GP_RESULT] = (float *)result.data;
  if (!items.keys && gp_bytes(&result)) memset(result.data, 0, gp_bytes(&result));

  const float scale = p->scale ? p->scale : 1 / sqrtf(items.depth);
  const gp_attention_parameters attention = {.scale = scale, .repeats = 1, .product = p->product};
  if (operands[GP_BIAS]) return gp_attend_biased(call, &attention, &items, operands);
  gp_trace("multihead/plain");
  for (int k = GP_QUERY; k <= GP_VALUE; k++) items.data[k] = (const float *)operands[k]->data;
  return gp_attend_items(call, &attention, &items);
}
