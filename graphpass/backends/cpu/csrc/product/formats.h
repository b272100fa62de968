/* These are the number types of products. Each is a record, which product.h describes, and which
 * the parameters of a kernel point to by the name that graphpass/backends/cpu/formats.py has. */
#pragma once

#include "kernel.h"

/* The right operand of a matrix product is stored in panels, [columns / GP_PANEL][depth][GP_PANEL],
 * on every instruction set. docs/layouts.md has pictures. */
enum { GP_PANEL = 16 };

typedef struct gp_product gp_product;

extern const gp_product GP_EXTERN(gp_float32);
extern const gp_product GP_EXTERN(gp_float16), GP_EXTERN(gp_bfloat16);
extern const gp_product GP_EXTERN(gp_int16), GP_EXTERN(gp_int8), GP_EXTERN(gp_int8_pairs);

/* The weights of the quantized ones are rounded to these limits. See quantized.h. */
enum {
  GP_LONG_BLOCK = 256,
  GP_SHORT_BLOCK = 64,
  GP_ROTATED_LINE = 16,
  GP_ROW_LENGTH = 32750, /* the lengths leave room for the rounding of each item */
  GP_COLUMN_LENGTH = 65500,
  GP_HALF_LENGTH = 178,
};
