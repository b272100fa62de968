/* A kernel without an anchor has pointwise ops, and perhaps reductions over its rows. */
#include "loops/sweep.h"

OrtStatus *GP_EXTERN(gp_run_pointwise)(gp_call *call) {
  gp_trace(call->kernel->row_axes ? "rows" : "pointwise");
  ORT_TRY(gp_resolve(call));
  ORT_TRY(gp_place_stores(call));
  return gp_run_sweeps(call);
}
