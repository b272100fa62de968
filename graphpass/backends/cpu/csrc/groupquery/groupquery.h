/* onnxruntime's GroupQueryAttention, with a cache of [batch, shared heads, capacity, width]. */
#pragma once

#include "kernel.h"

typedef struct {
  int64_t heads, shared_heads;
  float scale;
  bool rotates;
} gp_groupquery_parameters;
