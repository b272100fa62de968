/* onnxruntime's Attention: a projection to queries, keys and values, and an attention of those. */
#pragma once

#include "product/formats.h"

typedef struct {
  int64_t depth, heads, width;
  const gp_product *product; /* of the projection; the attention has no fewer than 16 bits */
  float scale, masked_score;
} gp_selfattention_parameters;
