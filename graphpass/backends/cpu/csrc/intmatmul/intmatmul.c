/* With zero points zx and zw, the sum over k of (x - zx) * (w - zw) is
 *
 *     dot(x, w) - zx * (sum(w) - depth * zw) - sum(x) * zw. */
#include "intmatmul/intmatmul.h"

#define GP_ITEMS_ARE_SIGNED 0
#include "matmul/blocks.h"
#include "product/integer.h"

typedef struct {
  gp_matmul_plan plan;
  gp_dot_form form;
  int64_t words;
  int32_t zero;
  int32_t *weight_factors;
  int32_t *row_sums; /* NULL where the weights' zero points are all 0 */
} gp_intmatmul_plan;

/* The word after the depth has the sum of a column, with each weight raised by 128. */
static void gp_find_column_terms(const gp_intmatmul_plan *w, gp_result_block b, int32_t *terms) {
  const int32_t raised = 128 * GP_WORD * w->words, depth = w->plan.depth;
  for (int64_t c = b.column; c < b.column + gp_round_up(b.columns, GP_PANEL); c += GP_LANES) {
    const int32_t *panel =
        (const int32_t *)w->plan.weights + c / GP_PANEL * w->plan.packing.panel_words;
    const gp_i32 sums = gp_read_words(panel + w->words * GP_PANEL + c % GP_PANEL) - raised;
    gp_write_words(terms + c - b.column,
                   (sums + depth * gp_read_words(w->weight_factors + c)) * -w->zero);
  }
}

static void gp_multiply_bytes(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args *p,
                              float *scratch) {
  const gp_intmatmul_plan *w = (const gp_intmatmul_plan *)m;
  gp_find_column_terms(w, b, (int32_t *)scratch);
  p->details = &(gp_integer_details){
      .form = w->form,
      .row_factors = w->row_sums ? w->row_sums + b.row : NULL,
      .column_factors = w->weight_factors + b.column,
      .terms = (int32_t *)scratch,
  };
  gp_run_block(m, b, p);
}

/* Copies the rows as unsigned bytes, padded with zeros to whole words. */
static void gp_copy_rows(const gp_intmatmul_plan *w, uint8_t *to, const uint8_t *from,
                         uint8_t flip) {
  const int64_t depth = w->plan.depth, pitch = w->words * GP_WORD;
  for (int64_t row = 0; row < w->plan.rows; row++, to += pitch, from += depth) {
    int64_t k = 0;
    for (; k + (int64_t)sizeof(gp_i32) <= depth; k += sizeof(gp_i32))
      gp_write_words(to + k, gp_read_words(from + k) ^ flip * GP_ONES);
    for (; k < pitch; k++) to[k] = k < depth ? from[k] ^ flip : 0;
  }
}

OrtStatus *GP_EXTERN(gp_run_intmatmul)(gp_call *call) {
  const gp_intmatmul_parameters *op = call->kernel->parameters;
  const gp_view *left = gp_anchor_operand(call, GP_TENSOR);
  const gp_view *weights = gp_anchor_operand(call, GP_WEIGHTS);
  gp_intmatmul_plan w = {
      .plan = {.multiply = gp_multiply_bytes, .scratch_floats = 2 * GP_BLOCK_COLUMNS},
      .form = gp_best_dot(call->state, op->has_small_weights),
      .words = gp_divide_up(op->depth, GP_WORD),
  };
  gp_matmul_plan *m = &w.plan;
  m->packing = (gp_packing){&gp_integer, .depth = w.words, .row_words = w.words,
                            .panel_words = (w.words + 1) * GP_PANEL};
  gp_zero_points zeros;
  const int64_t padded = gp_round_up(op->columns, GP_PANEL);
  if (!gp_size_product(m, left, op->depth, op->columns) ||
      gp_size(&weights->shape) != (w.words + 1) * GP_WORD * padded ||
      !gp_find_zero_points(&zeros, call, op->weights_were_unsigned, op->columns))
    return gp_refuse(call, "the operands of a MatMulInteger do not fit");
  ORT_TRY(gp_start_epilogue(call, &m->epilogue, &m->shape));

  const bool copies = zeros.flip || op->depth % GP_WORD;
  uint8_t *copy;
  const gp_buffer buffers[] = {
      {&copy, copies * m->rows * w.words},
      {&w.weight_factors, padded},
      {&w.row_sums, m->rows},
  };
  ORT_TRY(gp_allocate_buffers(call, buffers, GP_COUNT_OF(buffers)));
  if (m->rows) gp_trace("intmatmul");
  if (copies) gp_copy_rows(&w, copy, (const uint8_t *)left->data, zeros.flip);
  m->left = copies ? copy : (uint8_t *)left->data;
  m->weights = weights->data;
  w.zero = zeros.of_tensor;
  memset(w.weight_factors + op->columns, 0, (padded - op->columns) * sizeof(int32_t));
  if (!gp_list_weight_factors(&zeros, op->columns, w.weight_factors)) w.row_sums = NULL;
  for (int64_t row = 0, pitch = w.words * GP_WORD; w.row_sums && row < m->rows; row++)
    w.row_sums[row] = gp_sum_row((const uint8_t *)m->left + row * pitch, pitch);
  return gp_run_with_epilogue(&m->epilogue, gp_matmul_job(m, call));
}
