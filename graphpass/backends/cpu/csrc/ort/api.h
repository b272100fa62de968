/* The part of onnxruntime's C interface that the library uses.
 *
 * OrtApi is an append-only table of function pointers, so an entry is known by its slot. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ORT_API_VERSION = 17 }; /* the first with KernelContext_ParallelFor */
enum { ORT_SHAPE_REFERENCE_VERSION = 24 };
enum { ORT_FLOAT = 1, ORT_INT8 = 3, ORT_FLOAT16 = 10, ORT_BFLOAT16 = 16 }; /* element types */
enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { ORT_ARENA_ALLOCATOR = 1, ORT_DEFAULT_MEMORY = 0 };

typedef struct OrtStatus OrtStatus; /* NULL means success */
typedef struct OrtValue OrtValue;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtTensorInfo OrtTensorInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtMemoryInfo OrtMemoryInfo;

typedef struct OrtAllocator {
  uint32_t version;
  void *(*Alloc)(struct OrtAllocator *, size_t bytes);
  void (*Free)(struct OrtAllocator *, void *);
} OrtAllocator;

#define ORT_SKIP_TO(slot, previous) void *before_##slot[slot - previous - 1]

typedef struct {
  OrtStatus *(*CreateStatus)(int code, const char *message);
  ORT_SKIP_TO(26, 0);
  OrtStatus *(*CreateCustomOpDomain)(const char *name, OrtCustomOpDomain **domain);
  OrtStatus *(*CustomOpDomain_Add)(OrtCustomOpDomain *, const OrtCustomOp *);
  OrtStatus *(*AddCustomOpDomain)(OrtSessionOptions *, OrtCustomOpDomain *);
  ORT_SKIP_TO(51, 28);
  OrtStatus *(*GetTensorMutableData)(const OrtValue *, void **data);
  ORT_SKIP_TO(61, 51);
  OrtStatus *(*GetDimensionsCount)(const OrtTensorInfo *, size_t *rank);
  OrtStatus *(*GetDimensions)(const OrtTensorInfo *, int64_t *dims, size_t rank);
  ORT_SKIP_TO(65, 62);
  OrtStatus *(*GetTensorTypeAndShape)(const OrtValue *, OrtTensorInfo **);
  ORT_SKIP_TO(69, 65);
  OrtStatus *(*CreateCpuMemoryInfo)(int allocator_type, int memory_type, OrtMemoryInfo **);
  ORT_SKIP_TO(90, 69);
  OrtStatus *(*KernelContext_GetInput)(const OrtKernelContext *, size_t index, const OrtValue **);
  OrtStatus *(*KernelContext_GetOutput)(OrtKernelContext *, size_t index, const int64_t *dims,
                                        size_t rank, OrtValue **);
  ORT_SKIP_TO(94, 91);
  void (*ReleaseMemoryInfo)(OrtMemoryInfo *);
  ORT_SKIP_TO(99, 94);
  void (*ReleaseTensorTypeAndShapeInfo)(OrtTensorInfo *);
  ORT_SKIP_TO(130, 99);
  OrtStatus *(*AddSessionConfigEntry)(OrtSessionOptions *, const char *key, const char *value);
  ORT_SKIP_TO(132, 130);
  void (*ReleaseAllocator)(OrtAllocator *);
  ORT_SKIP_TO(193, 132);
  OrtStatus *(*KernelContext_GetGPUComputeStream)(const OrtKernelContext *, void **stream);
  ORT_SKIP_TO(237, 193);
  OrtStatus *(*HasSessionConfigEntry)(const OrtSessionOptions *, const char *key, int *has);
  OrtStatus *(*GetSessionConfigEntry)(const OrtSessionOptions *, const char *key, char *value,
                                      size_t *size);
  ORT_SKIP_TO(253, 238);
  OrtStatus *(*KernelContext_GetAllocator)(const OrtKernelContext *, const OrtMemoryInfo *,
                                           OrtAllocator **);
  ORT_SKIP_TO(274, 253);
  OrtStatus *(*KernelContext_ParallelFor)(const OrtKernelContext *, void (*task)(void *, size_t),
                                          size_t tasks, size_t batches, void *argument);
  /* The table has this entry only from ORT_SHAPE_REFERENCE_VERSION on. */
  ORT_SKIP_TO(414, 274);
  OrtStatus *(*GetTensorElementTypeAndShapeDataReference)(const OrtValue *, int *type,
                                                          const int64_t **dims, size_t *rank);
} OrtApi;

_Static_assert(offsetof(OrtApi, KernelContext_ParallelFor) == 274 * sizeof(void *),
               "a gap in OrtApi does not start at the slot before it");
_Static_assert(offsetof(OrtApi, GetTensorElementTypeAndShapeDataReference) == 414 * sizeof(void *),
               "a gap in OrtApi does not start at the slot before it");

typedef struct {
  const OrtApi *(*GetApi)(uint32_t version);
  const char *(*GetVersionString)(void);
} OrtApiBase;

struct OrtCustomOp {
  uint32_t version;
  void *CreateKernel;
  const char *(*GetName)(const OrtCustomOp *);
  const char *(*GetExecutionProviderType)(const OrtCustomOp *);
  int (*GetInputType)(const OrtCustomOp *, size_t index);
  size_t (*GetInputTypeCount)(const OrtCustomOp *);
  int (*GetOutputType)(const OrtCustomOp *, size_t index);
  size_t (*GetOutputTypeCount)(const OrtCustomOp *);
  void *KernelCompute;
  void (*KernelDestroy)(void *state);
  int (*GetInputCharacteristic)(const OrtCustomOp *, size_t index);
  int (*GetOutputCharacteristic)(const OrtCustomOp *, size_t index);
  int (*GetInputMemoryType)(const OrtCustomOp *, size_t index);
  void *variadic_queries[4];
  OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *,
                               void **state);
  OrtStatus *(*KernelComputeV2)(void *state, OrtKernelContext *);
  void *InferOutputShapeFn;
  void *GetStartVersion;
  void *GetEndVersion;
};

#define ORT_TRY(call)            \
  do {                           \
    OrtStatus *failure = (call); \
    if (failure) return failure; \
  } while (0)
