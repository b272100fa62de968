/* The dot products of some pairs of rows, within each matrix of a batch. */
#pragma once

#include "kernel.h"

typedef struct {
  int64_t rows, width;
  int64_t pitch;            /* of a matrix's copy, which is padded with zeros: 16, 32, 48 or 64 */
  gp_indices lefts, rights; /* for each pair, where its two rows start in that copy */
} gp_pairs_parameters;
