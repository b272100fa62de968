/* ONNX's own Attention op. The kernel's row function caps the scores and adds the masks. */
#pragma once

#include "product/formats.h"

typedef struct {
  int64_t heads, shared_heads; /* 0 where the operands have an axis for them */
  float scale;                 /* 0 stands for one over the root of a head's depth */
  bool is_causal;
  bool has_score_ops;
  bool only_adds_mask; /* whether the row function does no more than that */
  const gp_product *product;
} gp_onnxattention_parameters;
