/* The whole batch is projected at once. Each item then attends by itself, with its own mask. */
#include "selfattention/selfattention.h"

#include "attention/items.h"
#include "matmul/blocks.h"

enum { GP_INPUT, GP_WEIGHTS, GP_BIAS, GP_MASK };

static OrtStatus *gp_attend_projected(const gp_call *call, const float *projected,
                                      const gp_view *result) {
  const gp_selfattention_parameters *p = call->kernel->parameters;
  const int64_t hidden = result->shape.dims[0], tokens = result->shape.dims[1];
  const gp_attention_parameters attention = {
      .scale = p->scale, .repeats = 1, .product = p->product};
  const gp_items items = {
      .data = {projected, projected + hidden, projected + 2 * hidden, (float *)result->data},
      .pitches = {3 * hidden, 3 * hidden, 3 * hidden, hidden},
      .count = result->shape.dims[2],
      .queries = tokens,
      .keys = tokens,
      .heads = p->heads,
      .depth = p->width,
      .width = p->width,
      .mask = gp_anchor_operand(call, GP_MASK),
      .masked_score = p->masked_score,
  };
  return gp_attend_items(call, &attention, &items);
}

OrtStatus *GP_EXTERN(gp_run_selfattention)(gp_call *call) {
  const gp_selfattention_parameters *p = call->kernel->parameters;
  const gp_view *input = gp_anchor_operand(call, GP_INPUT);
  const gp_view *weights = gp_anchor_operand(call, GP_WEIGHTS);
  const gp_view *bias = gp_anchor_operand(call, GP_BIAS);
  const gp_view *mask = gp_anchor_operand(call, GP_MASK);
  const int64_t hidden = p->heads * p->width;
  gp_matmul_plan m = {.epilogue.call = call};
  if (input->shape.rank != 3 || !gp_size_product(&m, input, p->depth, 3 * hidden) ||
      !gp_take_weights(&m, call, p->product, weights) || gp_size(&bias->shape) != m.columns ||
      (mask && !gp_mask_fits(&mask->shape, m.shape.dims[2], m.shape.dims[1])))
    return gp_refuse(call, "the operands of an Attention do not fit");
  gp_view result = {.shape = m.shape};
  result.shape.dims[0] = hidden;
  ORT_TRY(gp_allocate_output(call, 0, &result));
  if (m.rows == 0) return NULL;

  gp_trace(mask ? "selfattention/masked" : "selfattention/plain");
  const gp_buffer buffers[] = {{&m.output, m.rows * m.columns}};
  ORT_TRY(gp_allocate_buffers(call, buffers, GP_COUNT_OF(buffers)));
  m.left = input->data;
  m.weights = weights->data;
  m.bias = (const float *)bias->data;
  ORT_TRY(gp_in_parallel(call, gp_matmul_job(&m, call)));
  return gp_attend_projected(call, m.output, &result);
}
