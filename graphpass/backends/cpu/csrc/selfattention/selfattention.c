/* The whole batch is projected at once. Each item then attends by itself, with its own mask. */
#include "selfattention/selfattention.h"

#include "attention/heads.h"
#include "matmul/floats.h"

enum { GP_INPUT, GP_WEIGHTS, GP_BIAS, GP_MASK };

/* A mask has a flag for each key, or for each item the end of its keys and perhaps their start. */
static bool gp_mask_fits(const gp_shape *mask, int64_t items, int64_t keys) {
  if (mask->rank == 1) return mask->dims[0] == items || mask->dims[0] == 2 * items;
  if (mask->rank != 2) return false;
  if (mask->dims[0] == 1) return mask->dims[1] == 1 || mask->dims[1] == items;
  return mask->dims[0] == keys && mask->dims[1] == items;
}

static bool gp_is_hidden(const gp_view *mask, int64_t items, int64_t item, int64_t key) {
  const int32_t *numbers = (const int32_t *)mask->data;
  const int64_t length = mask->shape.dims[0];
  /* onnxruntime takes a single flag for all keys to be no mask. */
  if (mask->shape.rank == 2) return length > 1 && numbers[item * length + key] <= 0;
  return key >= numbers[item] || (length == 2 * items && key < numbers[items + item]);
}

static OrtStatus *gp_attend_items(const gp_call *call, const float *projected, float *key_bias,
                                  const gp_view *result) {
  const gp_selfattention_parameters *p = call->kernel->parameters;
  const gp_view *mask = gp_operand_in_slot(call, p->slots[GP_MASK]);
  const int64_t hidden = result->shape.dims[0], keys = result->shape.dims[1],
                items = result->shape.dims[2];
  const gp_attention_parameters attention = {.scale = p->scale, .repeats = 1};
  for (int64_t item = 0; item < items; item++) {
    gp_attention_extras extras = {.keys = keys};
    for (int64_t key = 0; mask && key < gp_round_up(keys, GP_LANES); key++) {
      const bool is_hidden = key < keys && gp_is_hidden(mask, items, item, key);
      key_bias[key] = is_hidden ? p->masked_score : 0;
      if (is_hidden) extras.key_bias = key_bias;
    }
    const float *own = projected + item * keys * 3 * hidden;
    gp_view views[GP_RESULT + 1];
    for (int k = GP_QUERY; k <= GP_VALUE; k++)
      views[k] = gp_heads_view(own + k * hidden, p->heads, p->width, keys, 3 * hidden, p->width);
    views[GP_KEY] = gp_as_key(views[GP_KEY]);
    views[GP_RESULT] = gp_heads_view((float *)result->data + item * keys * hidden, p->heads,
                                     p->width, keys, hidden, p->width);
    ORT_TRY(gp_attend(call, &attention, views, &extras));
  }
  return NULL;
}

OrtStatus *GP_EXTERN(gp_run_selfattention)(gp_call *call) {
  const gp_selfattention_parameters *p = call->kernel->parameters;
  const gp_view *input = gp_operand_in_slot(call, p->slots[GP_INPUT]);
  const gp_view *weights = gp_operand_in_slot(call, p->slots[GP_WEIGHTS]);
  const gp_view *bias = gp_operand_in_slot(call, p->slots[GP_BIAS]);
  const gp_view *mask = gp_operand_in_slot(call, p->slots[GP_MASK]);
  const int64_t hidden = p->heads * p->width;
  gp_matmul_plan m = {.multiply = gp_multiply_floats};
  if (input->shape.rank != 3 || !gp_size_product(&m, input, p->depth, 3 * hidden) ||
      gp_size(&weights->shape) != m.depth * m.columns || gp_size(&bias->shape) != m.columns ||
      (mask && !gp_mask_fits(&mask->shape, m.shape.dims[2], m.shape.dims[1])))
    return gp_refuse(call, "the operands of an Attention do not fit");
  gp_view result = {.shape = m.shape};
  result.shape.dims[0] = hidden;
  ORT_TRY(gp_allocate_output(call, 0, &result));
  if (m.rows == 0) return NULL;

  gp_trace(mask ? "selfattention/masked" : "selfattention/plain");
  float *key_bias;
  const gp_buffer buffers[] = {{&m.output, m.rows * m.columns},
                               {&key_bias, gp_round_up(m.shape.dims[1], GP_LANES)}};
  gp_heap heap;
  if (!gp_heap_open(&heap, buffers, GP_COUNT_OF(buffers))) return gp_out_of_memory(call);
  m.left = input->data;
  m.weights = weights->data;
  m.bias = (const float *)bias->data;
  OrtStatus *status = gp_in_parallel(call, gp_matmul_job(&m, call));
  if (!status && m.epilogue.is_out_of_memory) status = gp_out_of_memory(call);
  if (!status) status = gp_attend_items(call, m.output, key_bias, &result);
  free(heap);
  return status;
}
