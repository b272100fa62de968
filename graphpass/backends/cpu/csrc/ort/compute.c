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

/* An anchor's result has a view after those of the inputs. */
static int gp_input_views(const gp_kernel *kernel) { return kernel->inputs.count + 1; }

static OrtStatus *gp_compute(gp_state *state, OrtKernelContext *context, gp_view *views) {
  const gp_kernel *kernel = state->kernel;
  gp_view *loads = views + gp_input_views(kernel);
  void *copies[kernel->inputs.count];
  memset(copies, 0, sizeof copies);
  gp_call call = {
      .api = state->api,
      .context = context,
      .kernel = kernel,
      .threads = gp_expected_threads(state),
      .state = state,
      .inputs = views,
      .loads = loads,
      .stores = loads + kernel->loads.count,
      .copies = copies,
      .copy_of = gp_copy_of,
  };
  for (int i = 0; i < kernel->inputs.count; i++) ORT_TRY(gp_read_input(&call, i));
  OrtStatus *status = kernel->run(&call);
  for (int i = 0; i < kernel->inputs.count; i++)
    if (copies[i]) free(copies[i]);
  return status;
}

/* A thread may have only 128 KiB of stack, so the views of a large group go on the heap. */
OrtStatus *GP_EXTERN(gp_op_compute)(void *opaque, OrtKernelContext *context) {
  enum { GP_STACK_VIEWS = 32 };
  gp_state *state = opaque;
  const gp_kernel *kernel = state->kernel;
  const int count = gp_input_views(kernel) + kernel->loads.count + kernel->stores.count;
  if (count <= GP_STACK_VIEWS) {
    gp_view views[count];
    return gp_compute(state, context, views);
  }
  gp_view *views = malloc(count * sizeof *views);
  if (!views) return gp_out_of_memory(&(gp_call){.api = state->api});
  OrtStatus *status = gp_compute(state, context, views);
  free(views);
  return status;
}
