/* The heads of one item of a batch, as onnxruntime's attention ops lay them out. */
#pragma once

#include "attention/attend.h"

/* Returns the view [1, heads, rows, width]. Both steps are in floats. */
static gp_view gp_heads_view(const float *data, int64_t heads, int64_t head_step, int64_t rows,
                             int64_t row_step, int64_t width) {
  return (gp_view){
      .data = (char *)data,
      .item_bytes = sizeof(float),
      .shape = {4, {width, rows, heads, 1}},
      .strides = {sizeof(float), row_step * sizeof(float), head_step * sizeof(float)},
  };
}

/* Returns the view [1, heads, width, rows], as an attention takes its key. */
static gp_view gp_as_key(gp_view heads) {
  gp_transpose(&heads, (gp_indices){4, (const int[]){0, 1, 3, 2}});
  return heads;
}
