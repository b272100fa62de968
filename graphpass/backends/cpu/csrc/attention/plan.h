/* What the tasks of one attention share, and how a block of queries gets into and out of one. */
#pragma once

#include <stdatomic.h>

#include "attention/attend.h"
#include "loops/sweep.h"
#include "loops/workspace.h"
#include "product/product.h"
#include "simd/shuffle.h"

typedef struct gp_shared_span gp_shared_span;

typedef struct {
  const gp_call *call;
  const gp_attention_parameters *attention;
  gp_attention_extras extras;
  const gp_product *product;
  atomic_bool is_out_of_memory;
  /* The values are added up before they are divided by the sum of their weights. If that overflows,
   * the attention runs again with smaller weights. A rounded one first runs again in floats, as it
   * does for a NaN. */
  atomic_bool *has_overflowed;
  float largest_weight;
  gp_operand query, key, value, result;
  gp_operand *loads; /* of f */
  gp_operand bias;   /* has data if the scores need no more than a factor and this dense bias */
  gp_shape scores;   /* with the batch axes of the result */
  int64_t heads, queries, keys, depth, width;
  int64_t chunk;        /* how many keys are scored at a time */
  int64_t scores_pitch; /* of the scores and the weights */
  int64_t mixed_pitch;
  gp_shared_span *spans; /* for each mask, block of queries and bound, or NULL: see spans.h */
  gp_shape masks;        /* has the batch axes along which f differs, and 1 for the others */
} gp_attention_plan;

/* A block is some queries of one head, against one chunk of keys. Its buffers are a task's own. */
typedef struct {
  int64_t index[GP_MAX_RANK]; /* where it starts among the scores */
  int64_t rows, keys;
  float *queries, *scores, *weights;
} gp_block;

static float *gp_matrix(const gp_attention_plan *a, const gp_operand *operand,
                        const int64_t *index) {
  char *address = operand->data;
  for (int axis = 2; axis < a->scores.rank; axis++) address += index[axis] * operand->strides[axis];
  return (float *)address;
}

static int64_t gp_step(const gp_operand *operand, int axis) {
  return operand->strides[axis] / sizeof(float);
}

static int64_t gp_attention_tasks(const gp_attention_plan *a) {
  double rows = (double)a->heads * gp_larger(a->queries, GP_GEMM_ROWS);
  return gp_task_count(a->call, rows * a->keys * (a->depth + a->width) / GP_TASK_PRODUCTS);
}

/* Copies the block's queries into its buffer, and scales them. */
static void gp_load_queries(const gp_attention_plan *a, const gp_block *block) {
  const int64_t down = gp_step(&a->query, 1), across = gp_step(&a->query, 0);
  const float *from = gp_matrix(a, &a->query, block->index) + block->index[1] * down;
  const float scale = a->attention->scale;
  for (int64_t r = 0; r < block->rows; r++)
    gp_copy_floats(block->queries + r * a->depth, from + r * down, across, a->depth);
  float *queries = block->queries;
  for (int64_t i = 0, count = scale == 1 ? 0 : block->rows * a->depth; i < count; i += GP_LANES)
    gp_write(queries + i, gp_read(queries + i) * scale);
}

static bool gp_has_overflowed(const float *mixed, int64_t width) {
  gp_f32 zeros = gp_splat(0); /* Zero times an Inf or a NaN is a NaN. */
  int64_t i = 0;
  for (; i + GP_LANES <= width; i += GP_LANES)
    zeros = gp_fma(gp_read(mixed + i), gp_splat(0), zeros);
  if (i < width) zeros = gp_fma(gp_read_part(mixed + i, width - i), gp_splat(0), zeros);
  return gp_any(zeros != zeros);
}

/* Writes the result of the block's query `row`, whose weights add up to `sum`. */
static void gp_store_result(const gp_attention_plan *a, const gp_block *block, int64_t row,
                            float *mixed, float sum) {
  const gp_operand *result = &a->result;
  float *to = gp_matrix(a, result, block->index) + (block->index[1] + row) * gp_step(result, 1);
  bool is_zero = a->keys == 0 || (a->attention->zeroes_nan && !(sum > 0));
  const gp_f32 factor = gp_splat(is_zero ? 0 : 1 / sum);
  const int64_t width = a->width;
  if (sum > 0 ? gp_has_overflowed(mixed, width) : isnan(sum) && gp_is_quantized(a->product))
    *a->has_overflowed = true;
  /* Adding 0 takes the sign from a zero. */
  if (gp_step(result, 0) == 1 && width >= GP_LANES) {
    for (int64_t next = 0; next < width; next += GP_LANES) {
      const int64_t i = gp_smaller(next, width - GP_LANES);
      gp_write(to + i, gp_fma(gp_read(mixed + i), factor, gp_splat(0)));
    }
    return;
  }
  for (int64_t i = 0; i < width; i += GP_LANES)
    gp_write(mixed + i, gp_fma(gp_read(mixed + i), factor, gp_splat(0)));
  gp_copy((char *)to, result->strides[0], (char *)mixed, sizeof(float), width, sizeof(float));
}
