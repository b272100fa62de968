/* The hand-written half of every kernel. It is compiled once for each instruction set. */
#pragma once

#include "attention.h"
#include "conv.h"
#include "matmul.h"
#include "pointwise.h"

OrtStatus *GP_EXTERN(gp_op_compute)(void *opaque, OrtKernelContext *context) {
  const gp_state *state = opaque;
  const gp_kernel *kernel = state->kernel;
  gp_view inputs[kernel->inputs.count + 1], loads[kernel->loads.count], stores[kernel->stores.count];
  void *copies[kernel->inputs.count];
  memset(copies, 0, sizeof copies);
  gp_call call = {state->api, context, kernel, state->cores, inputs, loads, stores, copies};
  for (int i = 0; i < kernel->inputs.count; i++) ORT_TRY(gp_read_input(&call, i));
  OrtStatus *status = kernel->run(&call);
  for (int i = 0; i < kernel->inputs.count; i++)
    if (copies[i]) free(copies[i]);
  return status;
}
