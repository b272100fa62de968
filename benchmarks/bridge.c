/* Lets onnxruntime's CPU provider run the CUDA ops of a kernel library, so that only a driver is
 * needed. Each call copies its inputs to the device, and its outputs back. bridge.py drives it. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ort/api.h"

enum { MOST_RANK = 12, MOST_TENSORS = 128, MOST_RECORDED = 256, POISON = 0xff };

#define DRIVER(name, ...)                                        \
  do {                                                           \
    int result = ((int (*)())dlsym(driver, #name))(__VA_ARGS__); \
    if (result) {                                                \
      fprintf(stderr, "bridge: %s gave %d\n", #name, result);    \
      abort();                                                   \
    }                                                            \
  } while (0)

typedef struct {
  OrtCustomOp ort;
  const OrtCustomOp *inner;
} bridged_op;

typedef struct {
  const OrtCustomOp *op;
  void *state;
} node;

typedef struct {
  size_t rank, bytes;
  int64_t dims[MOST_RANK];
  char *host, *device, *allocation;
} tensor;

/* The library sees it as its kernel context, and the tensors as its values. */
typedef struct {
  node node;
  OrtKernelContext *context; /* NULL in a replay */
  size_t output_count;
  tensor inputs[MOST_TENSORS], outputs[MOST_TENSORS];
} call;

static const OrtApi *real;
static OrtApi for_library;
static void *driver, *context;
static call *recorded[MOST_RECORDED];
static int recorded_count;

/* Python reads and sets these. */
void *bridge_stream;
OrtStatus *(*bridge_register)(OrtSessionOptions *, const OrtApiBase *);
bool bridge_records;   /* whether calls keep their memory on the device, to be replayed */
bool bridge_misaligns; /* whether tensors start one item after an aligned address */
bool bridge_in_place;  /* whether the first output takes the memory of the first input */

static size_t item_bytes(int onnx_type) {
  static const size_t bytes[] = {[1] = 4, [2] = 1, [6] = 4, [7] = 8, [9] = 1, [10] = 2};
  return bytes[onnx_type];
}

static void measure(tensor *t, int type) {
  t->bytes = item_bytes(type);
  for (size_t axis = 0; axis < t->rank; axis++) t->bytes *= t->dims[axis];
}

static void allocate(tensor *t, int type) {
  const size_t shift = bridge_misaligns ? item_bytes(type) : 0;
  if (!t->bytes) return;
  DRIVER(cuMemAlloc_v2, &t->allocation, t->bytes + shift);
  t->device = t->allocation + shift;
}

/* A replay has to read what the call before it wrote, as that may still be in the cache. */
static char *recorded_result(const tensor *input) {
  for (int c = recorded_count - 1; c >= 0; c--)
    for (size_t i = 0; i < recorded[c]->output_count; i++) {
      const tensor *output = &recorded[c]->outputs[i];
      if (output->host == input->host && output->bytes == input->bytes) return output->device;
    }
  return NULL;
}

static OrtStatus *upload(call *c, size_t index) {
  tensor *t = &c->inputs[index];
  const int type = c->node.op->GetInputType(c->node.op, index);
  const OrtValue *value;
  OrtTensorInfo *info;
  ORT_TRY(real->KernelContext_GetInput(c->context, index, &value));
  ORT_TRY(real->GetTensorMutableData(value, (void **)&t->host));
  ORT_TRY(real->GetTensorTypeAndShape(value, &info));
  ORT_TRY(real->GetDimensionsCount(info, &t->rank));
  ORT_TRY(real->GetDimensions(info, t->dims, t->rank));
  real->ReleaseTensorTypeAndShapeInfo(info);
  measure(t, type);
  if (!(t->device = recorded_result(t))) allocate(t, type);
  if (t->bytes) DRIVER(cuMemcpyHtoDAsync_v2, t->device, t->host, t->bytes, bridge_stream);
  return NULL;
}

static OrtStatus *get_output(OrtKernelContext *opaque, size_t index, const int64_t *dims,
                             size_t rank, OrtValue **value) {
  call *c = (call *)opaque;
  tensor *t = &c->outputs[index];
  if (c->context) {
    const int type = c->node.op->GetOutputType(c->node.op, index);
    ORT_TRY(real->KernelContext_GetOutput(c->context, index, dims, rank, value));
    ORT_TRY(real->GetTensorMutableData(*value, (void **)&t->host));
    t->rank = rank;
    memcpy(t->dims, dims, rank * sizeof *dims);
    measure(t, type);
    if (bridge_in_place && index == 0 && t->bytes <= c->inputs[0].bytes) {
      t->device = c->inputs[0].device;
    } else if (t->bytes) {
      allocate(t, type);
      DRIVER(cuMemsetD8Async, t->device, POISON, t->bytes, bridge_stream);
    }
  }
  *value = (OrtValue *)t;
  return NULL;
}

static OrtStatus *get_input(const OrtKernelContext *c, size_t index, const OrtValue **value) {
  *value = (const OrtValue *)&((const call *)c)->inputs[index];
  return NULL;
}

static OrtStatus *get_info(const OrtValue *value, OrtTensorInfo **info) {
  *info = (OrtTensorInfo *)value;
  return NULL;
}

static void release_info(OrtTensorInfo *info) {}

static OrtStatus *get_rank(const OrtTensorInfo *info, size_t *rank) {
  *rank = ((const tensor *)info)->rank;
  return NULL;
}

static OrtStatus *get_dims(const OrtTensorInfo *info, int64_t *dims, size_t rank) {
  memcpy(dims, ((const tensor *)info)->dims, rank * sizeof *dims);
  return NULL;
}

static OrtStatus *get_data(const OrtValue *value, void **data) {
  *data = ((const tensor *)value)->device;
  return NULL;
}

static OrtStatus *get_stream(const OrtKernelContext *c, void **stream) {
  *stream = bridge_stream;
  return NULL;
}

static void release(call *c) {
  for (int i = 0; i < MOST_TENSORS; i++) {
    if (c->inputs[i].allocation) DRIVER(cuMemFree_v2, c->inputs[i].allocation);
    if (c->outputs[i].allocation) DRIVER(cuMemFree_v2, c->outputs[i].allocation);
  }
  free(c);
}

static OrtStatus *run(call *c) {
  const OrtCustomOp *op = c->node.op;
  for (size_t i = 0; i < op->GetInputTypeCount(op); i++) ORT_TRY(upload(c, i));
  ORT_TRY(op->KernelComputeV2(c->node.state, (OrtKernelContext *)c));
  c->output_count = op->GetOutputTypeCount(op);
  for (tensor *t = c->outputs; t < c->outputs + c->output_count; t++)
    if (t->bytes) DRIVER(cuMemcpyDtoHAsync_v2, t->host, t->device, t->bytes, bridge_stream);
  return NULL;
}

static OrtStatus *compute(void *state, OrtKernelContext *real_context) {
  call *c = calloc(1, sizeof *c);
  c->node = *(node *)state;
  c->context = real_context;
  DRIVER(cuCtxSetCurrent, context);
  OrtStatus *status = run(c);
  DRIVER(cuStreamSynchronize, bridge_stream);
  c->context = NULL;
  if (bridge_records && !status && recorded_count < MOST_RECORDED) recorded[recorded_count++] = c;
  else release(c);
  return status;
}

static const OrtCustomOp *inner(const OrtCustomOp *op) { return ((const bridged_op *)op)->inner; }

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                         void **state) {
  node *n = *state = calloc(1, sizeof *n);
  n->op = inner(op);
  DRIVER(cuCtxSetCurrent, context);
  return n->op->CreateKernelV2(n->op, &for_library, info, &n->state);
}

static void destroy(void *state) {
  node *n = state;
  n->op->KernelDestroy(n->state);
  free(n);
}

static const char *provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }
static const char *name(const OrtCustomOp *op) { return inner(op)->GetName(inner(op)); }
static size_t inputs(const OrtCustomOp *op) { return inner(op)->GetInputTypeCount(inner(op)); }
static size_t outputs(const OrtCustomOp *op) { return inner(op)->GetOutputTypeCount(inner(op)); }
static int input_type(const OrtCustomOp *op, size_t i) {
  return inner(op)->GetInputType(inner(op), i);
}
static int output_type(const OrtCustomOp *op, size_t i) {
  return inner(op)->GetOutputType(inner(op), i);
}

static OrtStatus *add_op(OrtCustomOpDomain *domain, const OrtCustomOp *op) {
  if (strcmp(op->GetExecutionProviderType(op), "CUDAExecutionProvider")) return NULL;
  bridged_op *bridged = malloc(sizeof *bridged); /* It has to outlive every session. */
  *bridged = (bridged_op){*op, op};
  bridged->ort.GetName = name;
  bridged->ort.GetExecutionProviderType = provider;
  bridged->ort.GetInputType = input_type;
  bridged->ort.GetInputTypeCount = inputs;
  bridged->ort.GetOutputType = output_type;
  bridged->ort.GetOutputTypeCount = outputs;
  bridged->ort.CreateKernelV2 = create;
  bridged->ort.KernelComputeV2 = compute;
  bridged->ort.KernelDestroy = destroy;
  return real->CustomOpDomain_Add(domain, &bridged->ort);
}

static const OrtApi *get_api(uint32_t version) { return &for_library; }

/* The library then asks for shapes in the way that the bridge stands in for. */
static const char *get_version(void) { return "1.17.0"; }

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  real = base->GetApi(ORT_API_VERSION);
  memcpy(&for_library, real, offsetof(OrtApi, KernelContext_ParallelFor) + sizeof(void *));
  for_library.CustomOpDomain_Add = add_op;
  for_library.KernelContext_GetInput = get_input;
  for_library.KernelContext_GetOutput = get_output;
  for_library.KernelContext_GetGPUComputeStream = get_stream;
  for_library.GetTensorTypeAndShape = get_info;
  for_library.ReleaseTensorTypeAndShapeInfo = release_info;
  for_library.GetDimensionsCount = get_rank;
  for_library.GetDimensions = get_dims;
  for_library.GetTensorMutableData = get_data;
  return bridge_register(options, &(OrtApiBase){get_api, get_version});
}

/* Returns false if there is no driver, or no such device. */
bool bridge_start(int device) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver || ((int (*)())dlsym(driver, "cuInit"))(0)) return false;
  if (((int (*)())dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, device)) return false;
  DRIVER(cuCtxSetCurrent, context);
  DRIVER(cuStreamCreate, &bridge_stream, 1); /* It does not wait for the default stream. */
  return true;
}

int bridge_recorded(void) { return recorded_count; }

/* Queues some of the recorded calls again. Their sessions have to be open. */
bool bridge_replay(int first, int end, int times) {
  for (; times > 0; times--)
    for (call **c = recorded + first; c < recorded + end; c++)
      if ((*c)->node.op->KernelComputeV2((*c)->node.state, (OrtKernelContext *)*c)) return false;
  return true;
}

void bridge_forget(void) {
  while (recorded_count) release(recorded[--recorded_count]);
}
