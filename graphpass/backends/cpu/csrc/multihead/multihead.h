/* onnxruntime's MultiHeadAttention, on a query, a key and a value that each have three axes. */
#pragma once

#include "product/formats.h"

typedef struct {
  int64_t heads;
  float scale; /* 0 stands for one over the root of a head's depth */
  float masked_score;
  const gp_product *product;
} gp_multihead_parameters;
