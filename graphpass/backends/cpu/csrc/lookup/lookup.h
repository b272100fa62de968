/* A Concat along the second axis, of which some parts are rows of tables. */
#pragma once

#include "kernel.h"

/* Each part has two slots: its elements and nothing, or its indices and their table. */
typedef struct {
  gp_indices floats; /* of one item, in each part */
  gp_indices dims;   /* of the result from the last, apart from the batch */
} gp_lookup_parameters;
