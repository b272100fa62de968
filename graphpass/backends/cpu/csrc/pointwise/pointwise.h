/* A kernel without an anchor has pointwise ops, and perhaps reductions over its rows. */
#pragma once

#include "kernel.h"

OrtStatus *GP_EXTERN(gp_run_pointwise)(gp_call *);
