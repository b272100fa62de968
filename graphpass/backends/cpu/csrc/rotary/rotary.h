/* A rotary embedding of heads, which may be appended to a past along the second axis from the last.
 */
#pragma once

#include "kernel.h"

typedef struct {
  int64_t half;     /* of a head's channels */
  gp_indices order; /* how the heads are transposed */
} gp_rotary_parameters;
