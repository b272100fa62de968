/* The product of bytes, four steps of the depth to a word. It is exact, and its results are floats.
 *
 * The words of the left operand are its items. They are broadcast, and those of the right fill the
 * lanes. The file that includes this says in GP_ITEMS_ARE_SIGNED which of the two has the weights,
 * whose bytes are signed. If that is the left, the right is a slab. */
#pragma once

#include "ort/call.h"
#include "product/tiles.h"
#include "simd/dot.h"
#include "simd/shuffle.h"

enum { GP_WORD = 4, GP_LINES_AHEAD = 32, GP_INTEGER_ROWS = GP_LANES == 16 ? 8 : 4 };

/* Signed items serve many tiles, so it pays to widen them beforehand, with gp_widen_items. */
static bool gp_takes_shorts(gp_dot_form form) {
  return GP_ITEMS_ARE_SIGNED && GP_HAS_PAIRS && form == GP_DOT_WIDENED;
}

/* Each word becomes two: its even bytes as shorts, and its odd ones. Whole vectors are written. */
static void gp_widen_items(float *to, const uint8_t *items, int64_t words) {
  for (int64_t i = 0; i < words; i += GP_LANES) {
    gp_i32 bytes = {0};
    if (i + GP_LANES <= words) bytes = gp_read_words(items + i * GP_WORD);
    else memcpy(&bytes, items + i * GP_WORD, (words - i) * GP_WORD);
    gp_f32 shorts[] = {(gp_f32)((gp_shorts)bytes << 8 >> 8), (gp_f32)((gp_shorts)bytes >> 8)};
    gp_zip(shorts, 2);
    GP_UNROLLED(n, 2) gp_write(to + 2 * i + n * GP_LANES, shorts[n]);
  }
}

/* The zero points come in as terms: a result is its dot product, plus a term of the weights, plus
 * the product of a factor of its row and one of its column. */
typedef struct {
  gp_dot_form form;
  const int32_t *row_factors, *column_factors; /* there are none if the first is NULL */
  const int32_t *terms; /* of each row with signed items, where it may be NULL, or of each column */
} gp_integer_details;

/* The depth is in words. The size and the form are constants wherever this is inlined. */
GP_INLINE void gp_integer_tile(const gp_gemm_args *p, gp_gemm_tile *t, int height, int panels,
                               gp_dot_form form) {
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t panel_stride = p->panel_stride, step = t->step * panels / GP_UNROLL;
  const float *items[GP_INTEGER_ROWS], *right = t->right;
  gp_i32 sums[GP_INTEGER_ROWS][GP_GEMM_PANELS * GP_PANEL_VECTORS];
  gp_find_rows(p, items, t->row, t->rows, height);
  GP_UNROLLED(r, height)
    GP_UNROLLED(v, vectors) sums[r][v] = (gp_i32){0};
  const char *next = t->next;
  for (int64_t k = 0, words = p->depth; k < words; k++, next += step) {
    const float *line = right + (GP_ITEMS_ARE_SIGNED ? p->offsets[k] : k * GP_PANEL);
    /* Tall tiles share the fetching of the next panels. A low one is alone, and fetches its own. */
    if (!GP_ITEMS_ARE_SIGNED && height == GP_INTEGER_ROWS) gp_prefetch(next);
    if (!GP_ITEMS_ARE_SIGNED && height < GP_INTEGER_ROWS)
      GP_UNROLLED(n, panels) gp_prefetch_near(line + n * panel_stride + GP_LINES_AHEAD * GP_PANEL);
    gp_i32 held[GP_GEMM_PANELS * GP_PANEL_VECTORS];
    GP_UNROLLED(v, vectors) held[v] = gp_read_words(line + gp_across(v, panel_stride));
    if (gp_takes_shorts(form)) {
      GP_UNROLLED(odd, 2)
        GP_UNROLLED(r, height) {
          const gp_i32 item = gp_splat_word(items[r] + 2 * k + odd);
          GP_UNROLLED(v, vectors) {
            const gp_unsigned_shorts bytes = (gp_unsigned_shorts)held[v];
            const gp_i32 shorts = (gp_i32)(odd ? bytes >> 8 : bytes & 0xff);
            sums[r][v] = gp_dot_of_shorts(sums[r][v], shorts, item, form);
          }
        }
      continue;
    }
    GP_UNROLLED(r, height) {
      const gp_i32 item = gp_splat_word(items[r] + k);
      GP_UNROLLED(v, vectors)
        sums[r][v] = GP_ITEMS_ARE_SIGNED ? gp_dot(sums[r][v], held[v], item, form)
                                         : gp_dot(sums[r][v], item, held[v], form);
    }
  }
  t->next = next;
  const gp_integer_details d = *(const gp_integer_details *)p->details;
  const int64_t row = t->row, rows = t->rows, column = t->column;
  GP_UNROLLED(r, height) {
    if (r >= rows) continue;
    float *result = p->result + (row + r) * p->result_stride + column;
    GP_UNROLLED(v, vectors) {
      const int64_t c = column + v * GP_LANES;
      gp_i32 sum = sums[r][v];
      if (GP_ITEMS_ARE_SIGNED && d.terms) sum += d.terms[row + r];
      if (!GP_ITEMS_ARE_SIGNED) sum += gp_read_words(d.terms + c);
      if (d.row_factors) sum += d.row_factors[row + r] * gp_read_words(d.column_factors + c);
      gp_write(result + v * GP_LANES, __builtin_convertvector(sum, gp_f32));
    }
  }
}

GP_INLINE void gp_integer_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int height,
                                      int panels) {
  const gp_integer_details *d = p->details;
  GP_WITH_DOT_FORM(d->form, gp_integer_tile(p, t, height, panels, form));
}

#define GP_INTEGER_WIDEST(rows) GP_GEMM_PANELS
#define GP_INTEGER_TILE(rows, panels)                      \
  (rows <= GP_INTEGER_ROWS &&                              \
   (panels == GP_GEMM_PANELS ? GP_INTEGER_ROWS % rows == 0 \
                             : panels == 1 && (rows == 2 || rows == GP_INTEGER_ROWS)))
GP_DEFINE_TILING(gp_integer_tiling, gp_integer_microkernel, GP_PANEL, GP_INTEGER_TILE,
                 GP_INTEGER_WIDEST);

/* Whole panels are computed, so the result and the arrays of the columns need space for them. */
static const gp_product gp_integer = {.tiling = &gp_integer_tiling, .bits = 8};

/* Returns the sum of a row of items. */
static int32_t gp_sum_row(const uint8_t *items, int64_t bytes) {
  const gp_i32 ones = (gp_i32){0} + GP_ONES;
  gp_i32 sums = {0};
  int32_t sum = 0;
  int64_t i = 0;
  for (; i + (int64_t)sizeof sums <= bytes; i += sizeof sums) {
    const gp_i32 words = gp_read_words(items + i);
    sums = GP_ITEMS_ARE_SIGNED ? gp_dot(sums, ones, words, GP_DOT_PAIRS)
                               : gp_dot(sums, words, ones, GP_DOT_PAIRS);
  }
  for (; i < bytes; i++) sum += GP_ITEMS_ARE_SIGNED ? (int8_t)items[i] : items[i];
  GP_EACH_LANE(lane) sum += sums[lane];
  return sum;
}

/* The kernels take a tensor as unsigned bytes and weights as signed ones, which moves the zero
 * point of the other kind by 128. */
typedef struct {
  uint8_t flip; /* makes a byte of the tensor unsigned */
  int32_t of_tensor;
  const gp_view *of_weights;
  bool weights_were_unsigned;
} gp_zero_points;

enum { GP_TENSOR, GP_WEIGHTS, GP_TENSOR_ZERO, GP_WEIGHTS_ZERO };

/* Returns false unless the tensor has one zero point, and the weights one or `count`. */
static bool gp_find_zero_points(gp_zero_points *zeros, const gp_call *call,
                                bool weights_were_unsigned, int64_t count) {
  const gp_kernel *kernel = call->kernel;
  const gp_view *own = gp_anchor_operand(call, GP_TENSOR_ZERO);
  zeros->flip = kernel->inputs.items[kernel->operands.items[GP_TENSOR]].onnx == ORT_INT8 ? 128 : 0;
  zeros->of_weights = gp_anchor_operand(call, GP_WEIGHTS_ZERO);
  zeros->weights_were_unsigned = weights_were_unsigned;
  if (own && gp_size(&own->shape) != 1) return false;
  zeros->of_tensor = (own ? *(const uint8_t *)own->data : 0) ^ zeros->flip;
  return !zeros->of_weights || gp_size(&zeros->of_weights->shape) == 1 ||
         gp_size(&zeros->of_weights->shape) == count;
}

/* Leaves minus the weights' zero point for each of `count` outputs. Returns false if all are 0. */
static bool gp_list_weight_factors(const gp_zero_points *zeros, int64_t count, int32_t *factors) {
  const gp_view *view = zeros->of_weights;
  const uint8_t none = 0;
  const int64_t step = view && gp_size(&view->shape) > 1;
  const uint8_t flip = zeros->weights_were_unsigned ? 128 : 0,
                *bytes = view ? (uint8_t *)view->data : &none;
  int32_t any = -(int8_t)(bytes[0] ^ flip);
  int64_t i = 0;
  for (; !step && i + GP_LANES <= count; i += GP_LANES)
    gp_write_words(factors + i, (gp_i32){0} + any);
  for (; i < count; i++) any |= factors[i] = -(int8_t)(bytes[i * step] ^ flip);
  return any;
}
