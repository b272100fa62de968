/* The tensor is rounded or padded once. The driver then takes a block a strip at a time. */
#include "blockwise/blockwise.h"

#include "blockwise/gemv.h"
#include "blockwise/tiles.h"
#include "simd/convert.h"
#include "simd/subnormals.h"

enum { GP_LEFT, GP_WEIGHTS, GP_SCALES, GP_ZEROS, GP_BIAS };
enum { GP_MAX_BLOCK = 256, GP_DEQUANTIZED_DEPTH = 2 * GP_MAX_BLOCK };

static void gp_multiply_blockwise(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args *p,
                                  float *scratch) {
  const gp_blockwise_plan *w = (const gp_blockwise_plan *)m;
  const int64_t done = w->lanes ? gp_gemv_block(w, b, p) : 0;
  float *result = p->result;
  p->result += done;
  if (w->dequantizes) {
    p->widened = scratch + gp_strip_floats(w);
    p->slice = gp_part_size(w->blocks, GP_DEQUANTIZED_DEPTH / w->op->block, 1) * w->op->block;
  }
  gp_strip strip = gp_strip_in(scratch, w, b.row, b.column + done);
  p->details = &strip;
  if (done < b.columns)
    gp_run_block(m, (gp_result_block){b.row, b.rows, b.column + done, b.columns - done}, p);
  for (int64_t r = 0; w->bias && r < b.rows; r++, result += p->result_stride) {
    int64_t c = 0;
    for (; c + GP_LANES <= b.columns; c += GP_LANES)
      gp_write(result + c, gp_read(result + c) + gp_read(w->bias + b.column + c));
    for (; c < b.columns; c++) result[c] += w->bias[b.column + c];
  }
}

/* Returns the vector at `i`, once the even items of each 8 have gone before the odd ones. */
GP_INLINE gp_f32 gp_evens_first(const float *items, int64_t i) {
  const gp_i32 lane = GP_LANE_NUMBERS, evens = (lane & ~7) + (lane & 3) * 2;
  if (GP_LANES >= 8) return gp_pick(gp_read(items + i), gp_splat(0), evens + (lane >> 2 & 1));
  const gp_f32 low = gp_read(items + (i & ~7)), high = gp_read(items + (i | 4));
  return i & 4 ? gp_pick(low, high, evens + 1) : gp_pick(low, high, evens);
}

/* A comparison with a NaN gives its second operand. So the order is onnxruntime's, in which a block
 * of NaNs stays one. */
static float gp_largest_in_block(const float *items, int64_t block) {
  gp_f32 sizes = gp_splat(0);
  for (int64_t i = 0; i < block; i += GP_LANES)
    sizes = gp_larger_of(sizes, gp_abs_f32(gp_read(items + i)));
  GP_UNROLLED(n, __builtin_ctz(GP_LANES)) {
    const int apart = GP_LANES / 2 >> n;
    const gp_f32 upper = gp_pick(sizes, sizes, GP_LANE_NUMBERS ^ apart);
    sizes = apart >= 4 ? gp_larger_of(upper, sizes) : gp_larger_of(sizes, upper);
  }
  return sizes[0];
}

/* An item is not finite if it was a NaN, or if its block is so small that the factor overflows.
 * onnxruntime takes it for 0 with AVX-512, and for an arbitrary byte without. */
GP_INLINE gp_i32 gp_round_to_byte(gp_f32 x) {
  x = gp_select_f32(gp_abs_f32(x) <= FLT_MAX, gp_round_f32(x), gp_splat(0));
  return __builtin_convertvector(x, gp_i32) << 24 >> 24;
}

/* Rounds as onnxruntime does, so that the largest item of the block becomes 127. */
static void gp_round_block(const gp_blockwise_plan *w, const float *items, int64_t number) {
  const int64_t block = w->op->block;
  int8_t *to = (int8_t *)w->plan.left + number * block;
  const float largest = gp_largest_in_block(items, block), factor = largest ? 127 / largest : 0;
  gp_i32 sums = {0};
  for (int64_t i = 0; i < block; i += GP_LANES) {
    const gp_f32 x = w->op->bits == 4 ? gp_evens_first(items, i) : gp_read(items + i);
    const gp_i32 bytes = gp_round_to_byte(x * factor);
    sums += bytes;
    gp_write_low_bytes(to + i, bytes);
  }
  w->left_scales[number] = largest / 127;
  w->left_sums[number] = gp_sum_of_lanes(__builtin_convertvector(sums, gp_f32))[0];
}

static void gp_prepare_rows(const gp_blockwise_plan *w, const float *left) {
  const int64_t depth = w->plan.depth, block = w->op->block;
  for (int64_t row = 0, number = 0; row < w->plan.rows; row++)
    for (int64_t k = 0; k < depth; k += block, number++) {
      const float *items = left + row * depth + k;
      float padded[GP_MAX_BLOCK];
      if (k + block > depth) {
        memset(padded, 0, block * sizeof(float));
        items = memcpy(padded, items, (depth - k) * sizeof(float));
      }
      if (w->op->rounds_left) gp_round_block(w, items, number);
      else memcpy((float *)w->plan.left + number * block, items, block * sizeof(float));
    }
}

/* A tile scales the sum of each block, which has to stay finite until then. */
static bool gp_fits_tiles(const gp_matmul_plan *m) {
  const float most = FLT_MAX / GP_MAX_BLOCK / (UINT8_MAX + 1);
  return m->rows <= GP_MAX_STREAMED_ROWS &&
         gp_largest_magnitude(m->left, m->rows * m->depth, 1, 0) <= most;
}

static bool gp_has_size(const gp_view *optional, int64_t size) {
  return !optional || gp_size(&optional->shape) == size;
}

OrtStatus *GP_EXTERN(gp_run_blockwise)(gp_call *call) {
  const gp_blockwise_parameters *op = call->kernel->parameters;
  const gp_view *in[GP_BIAS + 1];
  for (int k = 0; k <= GP_BIAS; k++) in[k] = gp_anchor_operand(call, k);
  gp_blockwise_plan w = {
      .plan.multiply = gp_multiply_blockwise,
      .product = gp_blockwise_product(op->bits),
      .op = op,
      .blocks = gp_divide_up(op->depth, op->block),
      .block_words = op->block * op->bits / 32,
      .form = gp_best_dot(call->state, op->bits == 4),
  };
  gp_matmul_plan *m = &w.plan;
  if (!gp_size_product(m, in[GP_LEFT], op->depth, op->columns) ||
      !gp_has_size(in[GP_WEIGHTS], m->columns * w.blocks * w.block_words * sizeof(int32_t)) ||
      !gp_has_size(in[GP_SCALES], m->columns * w.blocks) || !gp_has_size(in[GP_BIAS], m->columns) ||
      !gp_has_size(in[GP_ZEROS], m->columns * gp_divide_up(w.blocks * op->bits, 8)))
    return gp_refuse(call, "the operands of a MatMulNBits do not fit");
  ORT_TRY(gp_start_epilogue(call, &m->epilogue, &m->shape));
  m->left = in[GP_LEFT]->data;
  m->weights = in[GP_WEIGHTS]->data;
  if (op->is_plain && gp_same_shape(&call->stores[0].shape, &m->shape))
    m->output = (float *)call->stores[0].data;
  w.scales = (const float *)in[GP_SCALES]->data;
  w.zeros = in[GP_ZEROS] ? (const uint8_t *)in[GP_ZEROS]->data : NULL;
  w.bias = in[GP_BIAS] ? (const float *)in[GP_BIAS]->data : NULL;
  w.dequantizes = !op->rounds_left && !gp_fits_tiles(m);
  /* A tile takes whole blocks, but a product of floats can stop anywhere. */
  const int64_t depth = w.dequantizes ? op->depth : w.blocks * op->block;
  m->packing = (gp_packing){
      .product = &w.product,
      .depth = depth,
      .row_words = depth / (op->rounds_left ? sizeof(float) : 1),
      .panel_words = w.blocks * w.block_words * GP_PANEL,
  };
  m->scratch_floats = gp_strip_floats(&w) + w.dequantizes * GP_DEQUANTIZED_DEPTH * GP_STRIP;

  if (op->rounds_left || depth > op->depth) {
    const int64_t blocks = m->rows * w.blocks;
    const bool is_gemv = op->rounds_left && !w.zeros && m->rows <= GP_MAX_GEMV_ROWS;
    const int64_t lanes = is_gemv * m->rows * gp_vectors_in_column(&w);
    const gp_buffer buffers[] = {
        {&w.lanes, lanes * sizeof(gp_row_lanes) / sizeof(float)},
        {&m->left, m->rows * m->packing.row_words},
        {&w.left_scales, blocks},
        {&w.left_sums, blocks},
    };
    ORT_TRY(gp_allocate_buffers(call, buffers, GP_COUNT_OF(buffers)));
    gp_prepare_rows(&w, (const float *)in[GP_LEFT]->data);
    if (is_gemv) gp_spread_rows(&w);
    else w.lanes = NULL;
  }
  return gp_run_with_epilogue(&m->epilogue, gp_matmul_job(m, call));
}
