/* This checks the operands of a matmul, and picks the product that suits its weights. */
#include "matmul/matmul.h"

#include "matmul/blocks.h"

/* What the epilogue adds is a bias only if it turns out to be one row. */
static void gp_plan_direct_writes(gp_matmul_plan *m, const gp_call *call) {
  static const float relu[] = {0, INFINITY};
  const gp_matmul_parameters *matmul = call->kernel->parameters;
  if (!matmul->is_plain || !gp_same_shape(&call->stores[0].shape, &m->shape)) return;
  if (matmul->adds) {
    const gp_view *bias = &call->loads[1 - gp_anchor_load(call->kernel)];
    if (gp_size(&bias->shape) != m->columns || bias->shape.rank == 0 ||
        bias->shape.dims[0] != m->columns)
      return;
    m->bias = (const float *)bias->data;
  }
  m->bounds = matmul->has_relu ? relu : NULL;
  m->output = (float *)call->stores[0].data;
}

OrtStatus *GP_EXTERN(gp_run_matmul)(gp_call *call) {
  const gp_matmul_parameters *matmul = call->kernel->parameters;
  const gp_view *left = gp_anchor_operand(call, 0), *weights = gp_anchor_operand(call, 1);
  gp_matmul_plan m = {.runs_backwards = matmul->runs_backwards};
  if (!gp_size_product(&m, left, matmul->depth, matmul->columns) ||
      !gp_take_weights(&m, call, matmul->product, weights))
    return gp_refuse(call, "the operands of a MatMul do not fit");
  ORT_TRY(gp_start_epilogue(call, &m.epilogue, &m.shape));
  m.left = left->data;
  m.weights = weights->data;
  gp_plan_direct_writes(&m, call);
  if (m.rows > 0) gp_trace(m.runs_backwards ? "matmul/backwards" : "matmul/forwards");
  return gp_run_with_epilogue(&m.epilogue, gp_matmul_job(&m, call));
}
