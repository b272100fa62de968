#include "pointwise/pointwise.h"

#include "loops/sweep.h"

OrtStatus *GP_EXTERN(gp_run_pointwise)(gp_call *call) {
  gp_trace(call->kernel->row_axes ? "rows" : "pointwise");
  ORT_TRY(gp_resolve(call));
  ORT_TRY(gp_place_stores(call));
  return gp_run_sweeps(call);
}
