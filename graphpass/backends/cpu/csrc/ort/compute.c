/* onnxruntime calls every kernel through here. */
#include "ort/call.h"

static OrtStatus *gp_read_input(const gp_call *call, int index) {
  const OrtApi *api = call->api;
  const OrtValue *value;
  OrtTensorInfo *info;
  size_t rank = 0;
  int64_t dims[GP_MAX_RANK];
  ORT_TRY(api->KernelContext_GetInput(call->context, index, &value));
  ORT_TRY(api->GetTensorTypeAndShape(value, &info));
  OrtStatus *status = api->GetDimensionsCount(info, &rank);
  if (!status && rank > GP_MAX_RANK) status = gp_refuse(call, "an input has too many axes");
  if (!status) status = api->GetDimensions(info, dims, rank);
  api->ReleaseTensorTypeAndShapeInfo(info);
  ORT_TRY(status);

  gp_view *view = &call->inputs[index];
  view->item_bytes = call->kernel->inputs.items[index].bytes;
  view->shape.rank = rank;
  for (size_t axis = 0; axis < rank; axis++) view->shape.dims[axis] = dims[rank - 1 - axis];
  gp_make_contiguous(view);
  return api->GetTensorMutableData(value, (void **)&view->data);
}

/* Work that is cut for more threads than there are repeats its setup and its halos. The first calls
 * allow for every core, and a later one now and then for threads that were busy or asleep. */
static int gp_expected_threads(gp_state *state) {
  enum { GP_FIRST_CALLS = 3, GP_CALLS_PER_PROBE = 16 };
  unsigned calls = atomic_fetch_add_explicit(&state->calls, 1, memory_order_relaxed);
  int seen = gp_larger(state->threads_seen, 1);
  if (calls < GP_FIRST_CALLS) return state->cores;
  return calls % GP_CALLS_PER_PROBE ? seen : gp_smaller(2 * seen, state->cores);
}

OrtStatus *GP_EXTERN(gp_op_compute)(void *opaque, OrtKernelContext *context) {
  gp_state *state = opaque;
  const gp_kernel *kernel = state->kernel;
  /* The fuser's limit on the operands of a group keeps these small enough for the stack. */
  gp_view inputs[kernel->inputs.count + 1], loads[kernel->loads.count + 1],
      stores[kernel->stores.count + 1];
  void *copies[kernel->inputs.count];
  memset(copies, 0, sizeof copies);
  gp_call call = {
      .api = state->api,
      .context = context,
      .kernel = kernel,
      .threads = gp_expected_threads(state),
      .state = state,
      .inputs = inputs,
      .loads = loads,
      .stores = stores,
      .copies = copies,
  };
  for (int i = 0; i < kernel->inputs.count; i++) ORT_TRY(gp_read_input(&call, i));
  OrtStatus *status = kernel->run(&call);
  for (int i = 0; i < kernel->inputs.count; i++)
    if (copies[i]) free(copies[i]);
  return status;
}
