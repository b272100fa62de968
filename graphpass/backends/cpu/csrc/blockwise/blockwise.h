/* onnxruntime's MatMulNBits. Each column of its weights is a run of blocks, and each block has a
 * scale and a zero point. Of two weights in a byte, the earlier is in the low bits. */
#pragma once

#include "kernel.h"

typedef struct {
  int64_t depth, columns, bits, block;
  bool rounds_left, is_plain;
} gp_blockwise_parameters;
