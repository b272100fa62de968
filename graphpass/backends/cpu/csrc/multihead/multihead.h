/* onnxruntime's MultiHeadAttention, on a query, a key and a value that each have three axes. */
#pragma once

#include "product/formats.h"

typedef struct {
  int slots[5]; /* the query, the key, the value, the bias and the mask */
  int64_t heads;
  float scale; /* 0 stands for one over the root of a head's depth */
  float masked_score;
  const gp_product *product;
} gp_multihead_parameters;

OrtStatus *GP_EXTERN(gp_run_multihead)(gp_call *);
