/* onnxruntime calls every kernel through here. */
#include "ort/call.h"

static char *gp_copy_of(const gp_call *call, const gp_view *input) {
  char *copy = malloc(gp_bytes(input));
  return copy ? memcpy(copy, input->data, gp_bytes(input)) : NULL;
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
      .copy_of = gp_copy_of,
  };
  for (int i = 0; i < kernel->inputs.count; i++) ORT_TRY(gp_read_input(&call, i));
  OrtStatus *status = kernel->run(&call);
  for (int i = 0; i < kernel->inputs.count; i++)
    if (copies[i]) free(copies[i]);
  return status;
}
