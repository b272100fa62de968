/* onnxruntime calls every kernel through here. */
#include "ort/call.h"

static char *gp_copy_of(const gp_call *call, const gp_view *input) {
  char *copy = gp_allocate(call, gp_bytes(input));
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

static OrtStatus *gp_compute(gp_call *call) {
  enum { GP_STACK_VIEWS = 32 };
  const gp_kernel *kernel = call->kernel;
  const int inputs = kernel->inputs.count + 1; /* An anchor's result has a view after the last. */
  const int count = inputs + kernel->loads.count + kernel->stores.count;
  /* A thread may have only 128 KiB of stack, so the views of a large group go on the heap. */
  gp_view on_stack[gp_smaller(count, GP_STACK_VIEWS)];
  call->inputs = count <= GP_STACK_VIEWS ? on_stack : gp_allocate(call, count * sizeof(gp_view));
  if (!call->inputs) return gp_out_of_memory(call);
  call->loads = call->inputs + inputs;
  call->stores = call->loads + kernel->loads.count;
  for (int i = 0; i < kernel->inputs.count; i++) ORT_TRY(gp_read_input(call, i));
  return kernel->run(call);
}

OrtStatus *GP_EXTERN(gp_op_compute)(void *opaque, OrtKernelContext *context) {
  gp_state *state = opaque;
  gp_memory memory = {0};
  OrtStatus *status = gp_compute(&(gp_call){
      .api = state->api,
      .context = context,
      .kernel = state->kernel,
      .threads = gp_expected_threads(state),
      .state = state,
      .memory = &memory,
      .copy_of = gp_copy_of,
  });
  for (gp_allocation *earlier; memory.last; memory.last = earlier) {
    earlier = memory.last->earlier;
    free(memory.last);
  }
  return status;
}
