/* The product of bytes, four steps of the depth to a word. It is exact, and its results are floats.
 *
 * Words of `items` are broadcast, and those of `vectors` fill the lanes. The file that includes
 * this says in GP_ITEMS_ARE_SIGNED which of the two has the signed bytes. */
#pragma once

#include "ort/call.h"
#include "product/product.h"
#include "simd/dot.h"
#include "simd/shuffle.h"

enum { GP_WORD = 4, GP_INTEGER_ROWS = GP_LANES == 16 ? 8 : 4 };
enum { GP_MAX_PAIRED_ROWS = GP_INTEGER_ROWS / 2 }; /* for these, a whole tile repeats too many */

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

typedef struct {
  const char *next;
  int64_t step;
} gp_panel_prefetch;

/* The zero points come in as terms: a result is its dot product, plus a term of the weights, plus
 * the product of a factor of its row and one of its column. */
typedef struct {
  gp_dot_form form;
  const uint8_t *items;
  int64_t item_stride; /* in bytes */
  const int32_t *vectors;
  int64_t panel_stride;
  const int32_t *offsets; /* for each word of the depth, where it is among the vectors */
  int64_t words;
  float *result;
  int64_t result_stride;
  const int32_t *row_factors, *column_factors; /* there are none if the first is NULL */
  const int32_t *row_terms;                    /* with signed items; may be NULL */
  const int32_t *column_terms;                 /* with unsigned items */
  gp_panel_prefetch prefetch;                  /* for each word of each tile in turn */
} gp_integer_args;

/* Of its `height` rows, those beyond `rows` repeat the last. The sizes and the form are constants
 * wherever this is inlined. */
GP_INLINE void gp_integer_microkernel(const gp_integer_args *p, int64_t row, int64_t rows,
                                      int64_t column, int height, int panels, gp_dot_form form) {
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t panel_stride = p->panel_stride;
  const int32_t *start = p->vectors + column / GP_PANEL * panel_stride;
  const uint8_t *items[GP_INTEGER_ROWS];
  gp_i32 sums[GP_INTEGER_ROWS][GP_GEMM_PANELS * GP_PANEL_VECTORS];
  GP_UNROLLED(r, height) {
    items[r] = p->items + (row + gp_smaller(r, rows - 1)) * p->item_stride;
    GP_UNROLLED(v, vectors) sums[r][v] = (gp_i32){0};
  }
  const int lines = height <= 2 ? panels : 1;
  const int64_t step = p->prefetch.step;
  const char *next = p->prefetch.next + row / height * p->words * step;
  for (int64_t k = 0, words = p->words; k < words; k++, next += step) {
    if (!GP_ITEMS_ARE_SIGNED)
      GP_UNROLLED(n, lines) gp_prefetch(next + n * GP_LINE_BYTES);
    const int32_t *line = start + p->offsets[k];
    gp_i32 held[GP_GEMM_PANELS * GP_PANEL_VECTORS];
    GP_UNROLLED(v, vectors)
      held[v] = gp_read_words(line + v / GP_PANEL_VECTORS * panel_stride +
                              v % GP_PANEL_VECTORS * GP_LANES);
    if (gp_takes_shorts(form)) {
      GP_UNROLLED(odd, 2)
        GP_UNROLLED(r, height) {
          const gp_i32 item = gp_splat_word(items[r] + (2 * k + odd) * GP_WORD);
          GP_UNROLLED(v, vectors) {
            const gp_unsigned_shorts bytes = (gp_unsigned_shorts)held[v];
            const gp_i32 shorts = (gp_i32)(odd ? bytes >> 8 : bytes & 0xff);
            sums[r][v] = gp_dot_of_shorts(sums[r][v], shorts, item, form);
          }
        }
      continue;
    }
    GP_UNROLLED(r, height) {
      const gp_i32 item = gp_splat_word(items[r] + k * GP_WORD);
      GP_UNROLLED(v, vectors)
        sums[r][v] = GP_ITEMS_ARE_SIGNED ? gp_dot(sums[r][v], held[v], item, form)
                                         : gp_dot(sums[r][v], item, held[v], form);
    }
  }
  GP_UNROLLED(r, height) {
    if (r >= rows) continue;
    float *result = p->result + (row + r) * p->result_stride + column;
    GP_UNROLLED(v, vectors) {
      const int64_t c = column + v * GP_LANES;
      gp_i32 sum = sums[r][v];
      if (GP_ITEMS_ARE_SIGNED && p->row_terms) sum += p->row_terms[row + r];
      if (!GP_ITEMS_ARE_SIGNED) sum += gp_read_words(p->column_terms + c);
      if (p->row_factors) sum += p->row_factors[row + r] * gp_read_words(p->column_factors + c);
      gp_write(result + v * GP_LANES, __builtin_convertvector(sum, gp_f32));
    }
  }
}

#define GP_DEFINE_INTEGER_TILE(name, height, panels)                                              \
  GP_OUT_OF_LINE void name(const gp_integer_args *p, int64_t row, int64_t rows, int64_t column) { \
    if (panels <= GP_GEMM_PANELS)                                                                 \
      GP_WITH_DOT_FORM(p->form,                                                                   \
                       gp_integer_microkernel(p, row, rows, column, height, panels, form));       \
  }

GP_DEFINE_INTEGER_TILE(gp_integer_wide_row, 1, GP_GEMM_PANELS)
GP_DEFINE_INTEGER_TILE(gp_integer_pair, 2, 1)
GP_DEFINE_INTEGER_TILE(gp_integer_wide_pair, 2, GP_GEMM_PANELS)
GP_DEFINE_INTEGER_TILE(gp_integer_tile, GP_INTEGER_ROWS, 1)
GP_DEFINE_INTEGER_TILE(gp_integer_wide_tile, GP_INTEGER_ROWS, GP_GEMM_PANELS)

/* Computes whole panels, so the result and the arrays of the columns need space for them. */
static void gp_integer_gemm(const gp_integer_args *p, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns;) {
    const bool is_wide = columns - column > (GP_GEMM_PANELS - 1) * GP_PANEL;
    for (int64_t row = 0; row < rows;) {
      const int64_t rest = rows - row;
      if (rest == 1 && is_wide) {
        gp_integer_wide_row(p, row++, 1, column);
      } else if (rest <= GP_MAX_PAIRED_ROWS) {
        (is_wide ? gp_integer_wide_pair : gp_integer_pair)(p, row, rest, column);
        row += 2;
      } else {
        (is_wide ? gp_integer_wide_tile : gp_integer_tile)(p, row, rest, column);
        row += GP_INTEGER_ROWS;
      }
    }
    column += (is_wide ? GP_GEMM_PANELS : 1) * GP_PANEL;
  }
}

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
static bool gp_find_zero_points(gp_zero_points *zeros, const gp_call *call, const int *slots,
                                bool weights_were_unsigned, int64_t count) {
  const gp_kernel *kernel = call->kernel;
  const gp_view *own = gp_operand_in_slot(call, slots[GP_TENSOR_ZERO]);
  zeros->flip =
      kernel->inputs.items[kernel->operands.items[slots[GP_TENSOR]]].onnx == ORT_INT8 ? 128 : 0;
  zeros->of_weights = gp_operand_in_slot(call, slots[GP_WEIGHTS_ZERO]);
  zeros->weights_were_unsigned = weights_were_unsigned;
  if (own && gp_size(&own->shape) != 1) return false;
  zeros->of_tensor = (own ? *(const uint8_t *)own->data : 0) ^ zeros->flip;
  return !zeros->of_weights || gp_size(&zeros->of_weights->shape) == 1 ||
         gp_size(&zeros->of_weights->shape) == count;
}

/* Leaves minus the weights' zero point for each of `count` outputs. Returns whether any is not 0.
 */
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
