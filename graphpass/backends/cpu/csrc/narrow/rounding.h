/* These functions round floats to the integers of a narrow product, and widen them again. */
#pragma once

#include "narrow/format.h"

#define gp_round_rows GP_EXTERN(gp_round_rows)
#define gp_round_columns GP_EXTERN(gp_round_columns)
#define gp_widen_panel GP_EXTERN(gp_widen_panel)

/* Bytes are stored with 128 added. A block that holds a NaN or an Inf gets a scale of NaN. */
void gp_round_rows(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                   int64_t rows, const gp_narrow_format *);

/* Does the same to 16 bits for whole vectors of columns. Each stride is from line to line. */
void gp_round_columns(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int64_t columns, const gp_narrow_format *);

/* Leaves a line of floats for each of `count` steps of a panel's depth, from `first` on. */
void gp_widen_panel(float *to, const float *panel, int64_t first, int64_t count,
                    const gp_narrow_format *);
