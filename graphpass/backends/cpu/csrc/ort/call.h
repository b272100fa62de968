/* One call of a kernel, and what it asks of onnxruntime: inputs, outputs, threads and errors. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "view.h"

typedef struct gp_allocation {
  struct gp_allocation *earlier;
  max_align_t data[];
} gp_allocation;

/* A call owns what it allocates until it ends, so a family may return from anywhere. */
typedef struct {
  gp_allocation *last;
  atomic_bool has_run_out; /* set by a task that gets no workspace */
} gp_memory;

struct gp_call {
  const OrtApi *api;
  OrtKernelContext *context;
  const gp_kernel *kernel;
  int threads; /* how many the work is cut for */
  gp_state *state;
  gp_view *inputs; /* and after the last, the result of the anchor */
  gp_view *loads, *stores;
  gp_memory *memory;
  char *(*copy_of)(const gp_call *, const gp_view *input); /* NULL means out of memory */
};

static OrtStatus *gp_refuse(const gp_call *call, const char *reason) {
  return call->api->CreateStatus(ORT_INVALID_ARGUMENT, reason);
}

static OrtStatus *gp_out_of_memory(const gp_call *call) {
  return call->api->CreateStatus(ORT_FAIL, "out of memory");
}

/* Returns NULL if there is no memory. Only the calling thread may ask, and no task. */
static void *gp_allocate(const gp_call *call, size_t bytes) {
  gp_allocation *allocation = malloc(sizeof *allocation + bytes);
  if (!allocation) return NULL;
  allocation->earlier = call->memory->last;
  call->memory->last = allocation;
  return allocation->data;
}

/* An older onnxruntime gives the dims only by way of an object, which takes several allocations. */
static OrtStatus *gp_copy_dims(const OrtApi *api, const OrtValue *value, int64_t dims[GP_MAX_RANK],
                               size_t *rank) {
  OrtTensorInfo *info;
  ORT_TRY(api->GetTensorTypeAndShape(value, &info));
  OrtStatus *status = api->GetDimensionsCount(info, rank);
  if (!status && *rank <= GP_MAX_RANK) status = api->GetDimensions(info, dims, *rank);
  api->ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

static OrtStatus *gp_read_input(const gp_call *call, int index) {
  const OrtApi *api = call->api;
  const OrtValue *value;
  int type;
  size_t rank = 0;
  int64_t copy[GP_MAX_RANK];
  const int64_t *dims = copy;
  ORT_TRY(api->KernelContext_GetInput(call->context, index, &value));
  /* A call on a device has no state. */
  if (call->state && call->state->lends_shapes)
    ORT_TRY(api->GetTensorElementTypeAndShapeDataReference(value, &type, &dims, &rank));
  else ORT_TRY(gp_copy_dims(api, value, copy, &rank));
  if (rank > GP_MAX_RANK) return gp_refuse(call, "an input has too many axes");

  gp_view *view = &call->inputs[index];
  view->item_bytes = call->kernel->inputs.items[index].bytes;
  view->shape.rank = rank;
  for (size_t axis = 0; axis < rank; axis++) view->shape.dims[axis] = dims[rank - 1 - axis];
  gp_make_contiguous(view);
  return api->GetTensorMutableData(value, (void **)&view->data);
}

/* Both views are contiguous. */
static bool gp_overlap(const gp_view *a, const gp_view *b) {
  uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
  return a_start < b_start + gp_bytes(b) && b_start < a_start + gp_bytes(a);
}

/* Through IOBinding, a caller can give one buffer as an input and as an output. Kernels read an
 * element more than once, and after others were written, so such an input is copied first. */
static OrtStatus *gp_copy_inputs_under(const gp_call *call, const gp_view *output,
                                       const gp_view *updated) {
  const gp_kernel *kernel = call->kernel;
  for (int i = 0; i < kernel->inputs.count; i++) {
    gp_view *input = &call->inputs[i];
    if (!gp_overlap(input, output) || !gp_bytes(input)) continue;
    if (input == updated && input->data == output->data &&
        gp_same_shape(&input->shape, &output->shape))
      continue;
    char *copy = call->copy_of(call, input);
    if (!copy) return gp_out_of_memory(call);
    for (int k = 0; k < kernel->loads.count; k++)
      if (kernel->loads.items[k].input == i)
        call->loads[k].data = copy + (call->loads[k].data - input->data);
    input->data = copy;
  }
  return NULL;
}

/* Gives data and strides to a view that has its shape. The loads must have been resolved. Inputs
 * may move, so a pointer to the data of one is taken only once all outputs are allocated.
 *
 * The input `updated` stays where it is if it is the very same tensor as the output. */
static OrtStatus *gp_allocate_update(const gp_call *call, int index, gp_view *view,
                                     const gp_view *updated) {
  OrtValue *value;
  int64_t dims[GP_MAX_RANK];
  int rank = view->shape.rank;
  for (int i = 0; i < rank; i++) dims[i] = view->shape.dims[rank - 1 - i];
  ORT_TRY(call->api->KernelContext_GetOutput(call->context, index, dims, rank, &value));
  if (!value) return gp_refuse(call, "an output is missing");
  view->item_bytes = call->kernel->outputs.items[index].type.bytes;
  gp_make_contiguous(view);
  ORT_TRY(call->api->GetTensorMutableData(value, (void **)&view->data));
  return gp_copy_inputs_under(call, view, updated);
}

static OrtStatus *gp_allocate_output(const gp_call *call, int index, gp_view *view) {
  return gp_allocate_update(call, index, view, NULL);
}

/* Gives the session's allocator, which the caller has to release. */
static OrtStatus *gp_open_allocator(const gp_call *call, OrtAllocator **allocator) {
  OrtMemoryInfo *memory;
  ORT_TRY(call->api->CreateCpuMemoryInfo(ORT_ARENA_ALLOCATOR, ORT_DEFAULT_MEMORY, &memory));
  OrtStatus *status = call->api->KernelContext_GetAllocator(call->context, memory, allocator);
  call->api->ReleaseMemoryInfo(memory);
  return status;
}

/* Returns NULL for an optional operand that is absent. */
static const gp_view *gp_anchor_operand(const gp_call *call, int slot) {
  const gp_indices operands = call->kernel->operands;
  if (slot >= operands.count || operands.items[slot] < 0) return NULL;
  return &call->inputs[operands.items[slot]];
}

/* The view has a shape once the family has given it one. */
static gp_view *gp_anchor_result(const gp_call *call) {
  return &call->inputs[call->kernel->inputs.count];
}

/* Returns the position of the anchor's result among the loads. */
static int gp_anchor_load(const gp_kernel *kernel) {
  int k = 0;
  while (kernel->loads.items[k].input != kernel->inputs.count) k++;
  return k;
}

/* Returns how many tasks to cut work into that would fill `worthwhile` of them. */
static int64_t gp_task_count(const gp_call *call, double worthwhile) {
  int64_t most = call->threads == 1 ? 1 : 2 * call->threads;
  if (worthwhile < 2) return 1;
  return worthwhile < most ? (int64_t)worthwhile / 2 * 2 : most;
}

/* A job is work on a number of items, which `tasks` calls of `run` share in ranges. */
typedef struct {
  void (*run)(void *argument, int64_t first, int64_t end);
  void *argument;
  int64_t items, tasks;
} gp_job;

typedef struct {
  gp_job job;
  atomic_int running, *threads_seen;
} gp_shared_job;

static void gp_run_task(void *argument, size_t task) {
  gp_shared_job *shared = argument;
  const gp_job *job = &shared->job;
  int running = atomic_fetch_add(&shared->running, 1) + 1, seen = *shared->threads_seen;
  while (seen < running && !atomic_compare_exchange_weak(shared->threads_seen, &seen, running)) {
  }
  job->run(job->argument, job->items * task / job->tasks, job->items * (task + 1) / job->tasks);
  atomic_fetch_sub(&shared->running, 1);
}

static OrtStatus *gp_in_parallel(const gp_call *call, gp_job job) {
  job.tasks = gp_smaller(job.tasks, job.items);
  if (job.tasks > 1) {
    gp_shared_job shared = {.job = job, .threads_seen = &call->state->threads_seen};
    ORT_TRY(
        call->api->KernelContext_ParallelFor(call->context, gp_run_task, job.tasks, 0, &shared));
  }
  if (job.tasks == 1) job.run(job.argument, 0, job.items);
  return call->memory->has_run_out ? gp_out_of_memory(call) : NULL;
}
