/* A node loads its kernel when its session opens. A call only queues work on onnxruntime's stream.
 */
#include "cuda/host/op.h"

#include <stdio.h>

#include "cuda/host/driver.h"
#include "cuda/host/schedule.h"

typedef struct {
  const OrtApi *api;
  const gp_kernel *kernel;
  gp_driver driver;
  CUcontext context;
  CUmodule module;
  CUfunction entries[GP_ENTRIES];
} gp_node;

typedef struct {
  gp_call call;
  const gp_node *node;
  CUstream stream;
  void **copies; /* for each input, its private copy or NULL */
} gp_cuda_call;

/* The message starts as those of onnxruntime do, so that one reader understands both. */
static OrtStatus *gp_checked(const gp_node *node, CUresult result, const char *doing) {
  if (!result) return NULL;
  const char *cause = NULL;
  char message[256];
  node->driver.cuGetErrorString(result, &cause);
  snprintf(message, sizeof message, "CUDA failure %d: %s, while %s a kernel of graphpass", result,
           cause ? cause : "unknown error", doing);
  return node->api->CreateStatus(ORT_FAIL, message);
}

const char *gp_cuda_provider(const OrtCustomOp *op) { return "CUDAExecutionProvider"; }

/* The provider has made its device's context the current one. The driver refuses each image that is
 * for another kind of GPU. */
static CUresult gp_load_module(gp_node *node) {
  const gp_cuda_parameters *code = node->kernel->parameters;
  const gp_driver *driver = &node->driver;
  CUresult result = driver->cuCtxGetCurrent(&node->context);
  if (result) return result;
  for (int i = 0; i < code->images.count; i++) {
    result = driver->cuModuleLoadData(&node->module, code->images.items[i]);
    if (!result) break;
    node->module = NULL;
  }
  const int entries = node->kernel->row_axes ? GP_ENTRIES : GP_LONG;
  for (int entry = 0; entry < entries && !result; entry++) {
    char name[64];
    snprintf(name, sizeof name, "%s_%s", code->name, gp_entry_names[entry]);
    result = driver->cuModuleGetFunction(&node->entries[entry], node->module, name);
  }
  return result;
}

OrtStatus *gp_cuda_create(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                          void **result) {
  gp_node *node = malloc(sizeof *node);
  *result = NULL;
  if (!node) return api->CreateStatus(ORT_FAIL, "out of memory");
  *node = (gp_node){.api = api, .kernel = ((const gp_op *)op)->kernel};
  OrtStatus *status =
      gp_open_driver(&node->driver)
          ? gp_checked(node, gp_load_module(node), "loading")
          : api->CreateStatus(ORT_FAIL, "NVIDIA's driver, libcuda.so.1, is missing or too old");
  if (status) gp_cuda_destroy(node);
  else *result = node;
  return status;
}

/* Any thread may close a session. */
void gp_cuda_destroy(void *state) {
  gp_node *node = state;
  if (node && node->module && !node->driver.cuCtxPushCurrent_v2(node->context)) {
    node->driver.cuModuleUnload(node->module);
    node->driver.cuCtxPopCurrent_v2(&node->context);
  }
  free(node);
}

static OrtStatus *gp_launch(const gp_cuda_call *cuda, const gp_sweep *sweep) {
  const gp_node *node = cuda->node;
  const gp_cuda_parameters *code = node->kernel->parameters;
  const gp_schedule schedule = gp_schedule_sweep(sweep, code->lanes);
  gp_trace(gp_entry_names[schedule.entry]);

  union {
    gp_small_space small;
    gp_wide_space wide;
  } space;
  gp_wide_operand operands[sweep->count]; /* those of a small launch take less */
  if (schedule.entry == GP_WIDE) gp_wide_arguments(&space.wide, operands, sweep, schedule.count);
  else gp_small_arguments(&space.small, (gp_small_operand *)operands, sweep, schedule.count);
  void *arguments[] = {&space, operands};
  CUresult result = node->driver.cuLaunchKernel(node->entries[schedule.entry], schedule.blocks, 1,
                                                1, schedule.threads_x, schedule.threads_y, 1, 0,
                                                cuda->stream, arguments, NULL);
  return gp_checked(node, result, "launching");
}

static OrtStatus *gp_run_sweep(const gp_cuda_call *cuda, gp_sweep *sweep) {
  if (gp_size(&sweep->shape) == 0) return NULL;
  if (!gp_collapse(sweep))
    return gp_refuse(&cuda->call, "an operand is broadcast within a reduced row");
  const int64_t cut = gp_cut(sweep), axis = sweep->shape.rank - 1;
  if (!cut) return gp_launch(cuda, sweep);

  gp_operand operands[sweep->count];
  gp_sweep rest = *sweep;
  rest.operands = memcpy(operands, sweep->operands, sizeof operands);
  for (int k = 0; k < rest.count; k++) operands[k].data += cut * operands[k].strides[axis];
  rest.shape.dims[axis] -= cut;
  sweep->shape.dims[axis] = cut;
  ORT_TRY(gp_run_sweep(cuda, sweep));
  return gp_run_sweep(cuda, &rest);
}

static OrtStatus *gp_run(gp_cuda_call *cuda) {
  const gp_call *call = &cuda->call;
  const gp_kernel *kernel = call->kernel;
  ORT_TRY(call->api->KernelContext_GetGPUComputeStream(call->context, (void **)&cuda->stream));
  for (int i = 0; i < kernel->inputs.count; i++) ORT_TRY(gp_read_input(call, i));
  ORT_TRY(gp_resolve(call));
  ORT_TRY(gp_place_stores(call));
  gp_operand operands[kernel->loads.count + kernel->stores.count];
  gp_sweep sweep = {.operands = operands};
  for (int store = 0; store < kernel->stores.count; store++)
    if (gp_begin_sweep(&sweep, call, store)) ORT_TRY(gp_run_sweep(cuda, &sweep));
  return NULL;
}

static char *gp_copy_on_device(const gp_call *call, const gp_view *input) {
  const gp_cuda_call *cuda = (const gp_cuda_call *)call;
  const gp_driver *driver = &cuda->node->driver;
  void *copy;
  if (driver->cuMemAllocAsync(&copy, gp_bytes(input), cuda->stream)) return NULL;
  cuda->copies[input - call->inputs] = copy;
  if (driver->cuMemcpyDtoDAsync_v2(copy, input->data, gp_bytes(input), cuda->stream)) return NULL;
  return copy;
}

OrtStatus *gp_cuda_compute(void *state, OrtKernelContext *context) {
  const gp_node *node = state;
  const gp_kernel *kernel = node->kernel;
  gp_view inputs[kernel->inputs.count], loads[kernel->loads.count], stores[kernel->stores.count];
  void *copies[kernel->inputs.count];
  memset(copies, 0, sizeof copies);
  gp_cuda_call cuda = {
      .node = node,
      .copies = copies,
      .call = {.api = node->api,
               .context = context,
               .kernel = kernel,
               .inputs = inputs,
               .loads = loads,
               .stores = stores,
               .copy_of = gp_copy_on_device},
  };
  OrtStatus *status = gp_run(&cuda);
  for (int i = 0; i < kernel->inputs.count; i++)
    if (copies[i]) node->driver.cuMemFreeAsync(copies[i], cuda.stream);
  return status;
}
