/* What generated code and the driver share: the description of a kernel.
 * It mirrors the loop IR in loop.py. */
#pragma once

#include "ort.h"

enum { GP_MAX_RANK = 12, GP_MAX_LANES = 16, GP_MAX_ITEM_BYTES = 8 };

/* The values are ONNX's. */
typedef enum { GP_F32 = 1, GP_U8 = 2, GP_I32 = 6, GP_I64 = 7, GP_BOOL = 9 } gp_type;

typedef enum { GP_WHOLE, GP_GIVEN, GP_EQUAL, GP_LAST_SHORTER } gp_division;

#define GP_LIST(type)  \
  struct {             \
    int count;         \
    const type *items; \
  }

typedef GP_LIST(int) gp_indices;

/* An input, or one piece of it once it is broadcast with the `source` inputs. */
typedef struct {
  int input;
  gp_indices source;
  int axis;
  gp_division division;
  GP_LIST(int64_t) sizes;
  int index;
} gp_load;

/* The next `stores` stores of the kernel, concatenated along `axis`. */
typedef struct {
  gp_type type;
  int stores;
  int axis;
} gp_output;

/* Element i is at index (i & mask). A mask of 0 repeats the one vector that `data` holds. */
typedef struct {
  void *data;
  int64_t mask;
} gp_stream;

typedef struct {
  const char *name;
  /* Computes `count` elements, no fewer than `lanes`. Takes the loads, then the stores. */
  void (*row)(const gp_stream *streams, int64_t count);
  int lanes;
  int cost; /* of one element, in loads */
  GP_LIST(gp_type) inputs;
  GP_LIST(gp_load) loads;
  GP_LIST(gp_indices) stores; /* for each, the loads whose shapes broadcast to its shape */
  GP_LIST(gp_output) outputs;
} gp_kernel;

typedef struct {
  OrtCustomOp ort;
  const gp_kernel *kernel;
} gp_op;

extern const char gp_domain[];
extern const gp_op gp_ops[];
extern const int gp_op_count;

const char *gp_op_name(const OrtCustomOp *);
const char *gp_op_provider(const OrtCustomOp *);
int gp_op_input_type(const OrtCustomOp *, size_t);
size_t gp_op_input_count(const OrtCustomOp *);
int gp_op_output_type(const OrtCustomOp *, size_t);
size_t gp_op_output_count(const OrtCustomOp *);
int gp_op_default(const OrtCustomOp *, size_t);
OrtStatus *gp_op_create(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
OrtStatus *gp_op_compute(void *, OrtKernelContext *);
void gp_op_destroy(void *);

#define GP_OP(description)                         \
  {                                                \
    {                                              \
        .version = ORT_API_VERSION,                \
        .GetName = gp_op_name,                     \
        .GetExecutionProviderType = gp_op_provider, \
        .GetInputType = gp_op_input_type,          \
        .GetInputTypeCount = gp_op_input_count,    \
        .GetOutputType = gp_op_output_type,        \
        .GetOutputTypeCount = gp_op_output_count,  \
        .KernelDestroy = gp_op_destroy,            \
        .GetInputCharacteristic = gp_op_default,   \
        .GetOutputCharacteristic = gp_op_default,  \
        .GetInputMemoryType = gp_op_default,       \
        .CreateKernelV2 = gp_op_create,            \
        .KernelComputeV2 = gp_op_compute,          \
    },                                             \
        &description                               \
  }
