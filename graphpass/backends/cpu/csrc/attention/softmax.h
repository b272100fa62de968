/* The softmax of an attention is taken a chunk of keys at a time. Weights are relative to the
 * largest score so far, and what was summed before a larger one came is scaled down. */
#pragma once

#include <float.h>

#include "attention/plan.h"
#include "simd/transcendental.h"

typedef struct {
  float max; /* of a query's scores */
  float sum; /* of its weights */
} gp_softmax;

/* The maximum is finite, so that a chunk of -Inf gets weights of 0 and not of NaN. */
static const gp_softmax gp_empty_softmax = {.max = -FLT_MAX, .sum = 0};

/* Returns the factor that makes weights relative to `max`, which is no less than their own. */
static float gp_rescaling(const gp_attention_plan *a, gp_softmax softmax, float max) {
  float factor = gp_exp_of_nonpositive_f32(gp_splat(softmax.max - max))[0];
  return a->attention->zeroes_nan && isnan(factor) ? 0 : factor;
}

static void gp_apply_score_ops(const gp_attention_plan *a, const gp_block *block) {
  const gp_kernel *kernel = a->call->kernel;
  int loads = kernel->loads.count, anchor = gp_anchor_load(kernel);
  gp_operand operands[loads + 1];
  for (int k = 0; k <= loads; k++) {
    if (k == loads || k == anchor) {
      operands[k].data = (char *)(k == loads ? block->scores : block->weights);
      operands[k].item_bytes = sizeof(float);
      operands[k].strides[0] = sizeof(float);
      operands[k].strides[1] = a->scores_pitch * sizeof(float);
    } else {
      operands[k] = a->loads[k];
      operands[k].data = gp_address(&a->loads[k], block->index, a->scores.rank);
    }
  }
  gp_sweep sweep = {
      .kernel = kernel,
      .shape = {.rank = 2, .dims = {block->keys, block->rows}},
      .operands = operands,
      .count = loads + 1,
  };
  gp_sweep_range(&sweep, 0, block->keys * block->rows);
}

static void gp_mask(const gp_attention_plan *a, const gp_block *block, float *scores) {
  const gp_attention_extras *extras = &a->extras;
  for (int64_t r = 0; r < block->rows; r++, scores += a->scores_pitch) {
    for (int64_t i = 0; extras->key_bias && i < block->keys; i += GP_LANES)
      gp_write(scores + i, gp_read(scores + i) + gp_read(extras->key_bias + block->index[0] + i));
    if (!extras->is_causal) continue;
    const int64_t seen = extras->past + block->index[1] + r + 1 - block->index[0];
    for (int64_t i = gp_larger(seen, 0) / GP_LANES * GP_LANES; i < block->keys; i += GP_LANES) {
      const gp_bool is_seen = gp_lanes_between(0, gp_larger(seen - i, 0));
      gp_write(scores + i, gp_select_f32(is_seen, gp_read(scores + i), gp_splat(-INFINITY)));
    }
  }
}

/* Applies f and the masks to the products in the block's weights. Returns where the scores are. */
static float *gp_score(const gp_attention_plan *a, const gp_block *block) {
  float *scores = a->attention->has_score_ops ? block->scores : block->weights;
  if (a->attention->has_score_ops) gp_apply_score_ops(a, block);
  if (a->extras.key_bias || a->extras.is_causal) gp_mask(a, block, scores);
  return scores;
}

/* Returns the largest of `max` and the scores. Fills their last vector with -Inf. */
static float gp_largest_score(float *scores, int64_t count, float max) {
  const int64_t whole = count / GP_LANES * GP_LANES;
  gp_f32 even = gp_splat(max), odd = even;
  int64_t i = 0;
  for (; i + GP_LANES < whole; i += 2 * GP_LANES) {
    even = gp_larger_of(gp_read(scores + i), even);
    odd = gp_larger_of(gp_read(scores + i + GP_LANES), odd);
  }
  if (i < whole) even = gp_larger_of(gp_read(scores + i), even);
  if (whole < count) {
    gp_bool is_score = gp_lanes_between(0, count - whole);
    gp_f32 last = gp_select_f32(is_score, gp_read(scores + whole), gp_splat(-INFINITY));
    gp_write(scores + whole, last);
    odd = gp_larger_of(last, odd);
  }
  return gp_max_of_lanes(gp_larger_of(even, odd))[0];
}

/* Does the same for scores that it first makes of products, by a factor and a bias. */
GP_INLINE float gp_largest_biased(float *scores, float factor, const float *bias, int64_t count,
                                  float max) {
  const gp_f32 factors = gp_splat(factor);
  gp_f32 largest[2] = {gp_splat(max), gp_splat(max)};
  int64_t i = 0;
  for (; i + 2 * GP_LANES <= count; i += 2 * GP_LANES)
    GP_UNROLLED(n, 2) {
      const int64_t at = i + n * GP_LANES;
      const gp_f32 x = gp_read(scores + at) * factors + gp_read(bias + at);
      gp_write(scores + at, x);
      largest[n] = gp_larger_of(x, largest[n]);
    }
  if (i + GP_LANES <= count) {
    const gp_f32 x = gp_read(scores + i) * factors + gp_read(bias + i);
    gp_write(scores + i, x);
    largest[0] = gp_larger_of(x, largest[0]);
    i += GP_LANES;
  }
  if (i < count) {
    gp_f32 x = gp_read(scores + i) * factors + gp_read_part(bias + i, count - i);
    x = gp_select_f32(gp_lanes_between(0, count - i), x, gp_splat(-INFINITY));
    gp_write(scores + i, x);
    largest[1] = gp_larger_of(x, largest[1]);
  }
  return gp_max_of_lanes(gp_larger_of(largest[0], largest[1]))[0];
}

/* Turns the block's products into scores, and raises each maximum. Returns where the scores are.
 * In loops of their own, the rows do not wait for each other. */
static float *gp_score_and_compare(const gp_attention_plan *a, const gp_block *block,
                                   gp_softmax *softmaxes) {
  const int64_t pitch = a->scores_pitch, keys = block->keys;
  if (!a->bias.data) {
    float *scores = gp_score(a, block);
    for (int64_t r = 0; r < block->rows; r++)
      softmaxes[r].max = gp_largest_score(scores + r * pitch, keys, softmaxes[r].max);
    return scores;
  }
  const float *bias = (const float *)gp_address(&a->bias, block->index, a->scores.rank);
  const float factor = a->attention->has_score_ops ? a->attention->biased_factor : 1;
  const int64_t down = gp_step(&a->bias, 1);
  float *scores = block->weights;
  for (int64_t r = 0; r < block->rows; r++)
    softmaxes[r].max =
        gp_largest_biased(scores + r * pitch, factor, bias + r * down, keys, softmaxes[r].max);
  return scores;
}

/* Leaves exp(score - max) in `weights`, and returns their sum. */
GP_INLINE float gp_exponentiate(float *weights, const float *scores, int64_t count, float max,
                                bool is_rough) {
  gp_f32 sums = gp_splat(0);
  for (int64_t i = 0; i < count; i += GP_LANES) {
    const gp_f32 x = gp_read(scores + i) - max;
    const gp_f32 weight =
        is_rough ? gp_rough_exp_of_nonpositive_f32(x) : gp_exp_of_nonpositive_f32(x);
    gp_write(weights + i, weight);
    sums += weight;
  }
  return gp_sum_of_lanes(sums)[0];
}

/* Turns the block's products into weights. Each softmax comes with the maximum so far, and leaves
 * with the new one and the sum of these weights alone. */
static void gp_weigh(const gp_attention_plan *a, const gp_block *block, gp_softmax *softmaxes) {
  const int64_t pitch = a->scores_pitch;
  const float *scores = gp_score_and_compare(a, block, softmaxes);
  for (int64_t r = 0; r < block->rows; r++) {
    float *weights = block->weights + r * pitch;
    const float *own = scores + r * pitch, max = softmaxes[r].max;
    softmaxes[r].sum = gp_is_quantized(a->product)
                           ? gp_exponentiate(weights, own, block->keys, max, true)
                           : gp_exponentiate(weights, own, block->keys, max, false);
    if (a->attention->zeroes_nan && isnan(softmaxes[r].sum))
      memset(weights, 0, block->keys * sizeof(float));
    if (a->largest_weight == 1) continue;
    softmaxes[r].sum *= a->largest_weight;
    for (int64_t i = 0; i < block->keys; i += GP_LANES)
      gp_write(weights + i, gp_read(weights + i) * a->largest_weight);
  }
}
