/* An attention is softmax(f(query @ key)) @ value, where f is the kernel's row function. */
#pragma once

#include "product/formats.h"

typedef struct {
  gp_indices orders[4];      /* how the query, the key, the value and the result are transposed */
  bool zeroes_nan;           /* whether a row of weights that is NaN becomes 0 */
  float scale;               /* of the query */
  bool has_score_ops;        /* whether f does anything */
  bool is_monotone;          /* whether each score only rises, or only falls, with its product */
  float biased_factor;       /* if not 0, f multiplies a product by this and adds its other load */
  int64_t repeats;           /* how many heads in a row share one of the key and the value */
  const gp_product *product; /* if it is quantized, many queries are rounded */
} gp_attention_parameters;

OrtStatus *GP_EXTERN(gp_run_attention)(gp_call *);
