/* onnxruntime's encoders attend within each item of a batch, under a mask over its keys. */
#pragma once

#include "attention/heads.h"
#include "simd/vector.h"

/* The query, the key, the value and the result each have the heads of a token side by side. */
typedef struct {
  const float *data[GP_RESULT + 1];
  int64_t pitches[GP_RESULT + 1]; /* from one token to the next */
  int64_t count, queries, keys, heads, depth, width;
  const gp_view *mask; /* may be NULL */
  float masked_score;
} gp_items;

/* A mask has a flag for each key, or for each item the end of its keys. The ends may be followed by
 * the starts, or by two lists of offsets that only onnxruntime's GPU kernels read. */
static bool gp_mask_fits(const gp_shape *mask, int64_t items, int64_t keys) {
  if (mask->rank == 1) {
    const int64_t length = mask->dims[0];
    return length == items || length == 2 * items || length == 3 * items + 2;
  }
  if (mask->rank != 2) return false;
  if (mask->dims[0] == 1) return mask->dims[1] == 1 || mask->dims[1] == items;
  return mask->dims[0] == keys && mask->dims[1] == items;
}

static bool gp_is_hidden(const gp_items *items, int64_t item, int64_t key) {
  const gp_shape *mask = &items->mask->shape;
  const int32_t *numbers = (const int32_t *)items->mask->data;
  const int64_t length = mask->dims[0], count = items->count;
  if (mask->rank == 1)
    return key >= numbers[item] || (length == 2 * count && key < numbers[count + item]);
  /* onnxruntime takes a flag that is shared by several keys or items to be no mask. */
  return length == items->keys && mask->dims[1] == count && numbers[item * length + key] <= 0;
}

static OrtStatus *gp_attend_item(const gp_call *call, const gp_attention_parameters *attention,
                                 const gp_items *items, int64_t item, float *key_bias) {
  const int64_t keys = items->keys;
  gp_attention_extras extras = {.keys = keys};
  for (int64_t key = 0; items->mask && key < gp_round_up(keys, GP_LANES); key++) {
    const bool is_hidden = key < keys && gp_is_hidden(items, item, key);
    key_bias[key] = is_hidden ? items->masked_score : 0;
    if (is_hidden) extras.key_bias = key_bias;
  }
  gp_view views[GP_RESULT + 1];
  for (int k = GP_QUERY; k <= GP_RESULT; k++) {
    const int64_t tokens = k == GP_KEY || k == GP_VALUE ? keys : items->queries;
    const int64_t width = k == GP_QUERY || k == GP_KEY ? items->depth : items->width;
    const float *own = items->data[k] + item * tokens * items->pitches[k];
    views[k] = gp_heads_view(own, items->heads, width, tokens, items->pitches[k], width);
  }
  views[GP_KEY] = gp_as_key(views[GP_KEY]);
  return gp_attend(call, attention, views, &extras);
}

static OrtStatus *gp_attend_items(const gp_call *call, const gp_attention_parameters *attention,
                                  const gp_items *items) {
  float *key_bias = malloc((items->keys + GP_LANES) * sizeof(float));
  if (!key_bias) return gp_out_of_memory(call);
  OrtStatus *status = NULL;
  for (int64_t item = 0; item < items->count && !status; item++)
    status = gp_attend_item(call, attention, items, item, key_bias);
  free(key_bias);
  return status;
}
