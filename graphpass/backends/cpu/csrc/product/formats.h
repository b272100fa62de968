/* These are the number types of products. Each is a record, which product.h describes. */
#pragma once

#include "kernel.h"
#include "product/panel.h"

typedef struct gp_product gp_product;

extern const gp_product GP_EXTERN(gp_float32);
extern const gp_product GP_EXTERN(gp_float16), GP_EXTERN(gp_bfloat16);
