/* What generated code and the driver share: the description of a kernel.
 * It mirrors the loop IR in loop.py. */
#pragma once

#include "ort.h"

enum { GP_MAX_RANK = 12, GP_MAX_ITEM_BYTES = 8 };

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
  int added_axes; /* of size 1, after the last */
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

/* Axes are height and width. A 1-D convolution has a height of 1. */
typedef struct {
  int spatial_axes, in_channels, out_channels, groups;
  int is_transposed, is_packed, may_pair, has_subnormals;
  int kernel[2], strides[2], dilations[2], pads_before[2], pads_after[2], output_padding[2];
} gp_conv;

typedef struct {
  gp_indices orders[4]; /* how the query, the key, the value and the result are transposed */
  int zeroes_nan;       /* whether a row of weights that is NaN becomes 0 */
  float scale;          /* of the query */
} gp_attention;

typedef struct gp_call gp_call;

typedef struct {
  /* Computes `count` elements; fewer than a vector still read and write a whole one.
   * Takes the loads, then the stores. */
  void (*row)(const gp_stream *streams, int64_t count);
  int row_axes; /* how many of the last axes `row` reduces over, and so has to get at once */
  int cost;     /* of one element, in loads */
  GP_LIST(gp_type) inputs;
  GP_LIST(gp_load) loads;
  GP_LIST(gp_indices) stores; /* for each, the loads whose shapes broadcast to its shape */
  GP_LIST(gp_output) outputs;

  /* A product of the inputs `operands` may come first. Loads see it as one input more. */
  OrtStatus *(*run)(gp_call *);
  gp_indices operands;
  union {
    struct {
      int64_t depth, columns;
      int runs_backwards;
    } matmul;
    gp_conv conv;
    gp_attention attention;
  };
} gp_kernel;

typedef struct {
  OrtCustomOp ort;
  const char *name;
  const gp_kernel *kernel;
} gp_op;

typedef struct {
  const char *domain;
  GP_LIST(gp_op) ops;
} gp_library;

/* One library may hold the same code for several instruction sets, each with its own GP_ARCH. */
#define GP_PASTE(name, arch) name##_##arch
#define GP_SUFFIXED(name, arch) GP_PASTE(name, arch)
#define GP_EXTERN(name) GP_SUFFIXED(name, GP_ARCH)

OrtStatus *GP_EXTERN(gp_run_pointwise)(gp_call *);
OrtStatus *GP_EXTERN(gp_run_matmul)(gp_call *);
OrtStatus *GP_EXTERN(gp_run_conv)(gp_call *);
OrtStatus *GP_EXTERN(gp_run_attention)(gp_call *);
OrtStatus *GP_EXTERN(gp_op_compute)(void *state, OrtKernelContext *);

typedef struct {
  const OrtApi *api;
  const gp_kernel *kernel;
  int cores;
} gp_state;

const char *gp_op_name(const OrtCustomOp *);
const char *gp_op_provider(const OrtCustomOp *);
int gp_op_input_type(const OrtCustomOp *, size_t);
size_t gp_op_input_count(const OrtCustomOp *);
int gp_op_output_type(const OrtCustomOp *, size_t);
size_t gp_op_output_count(const OrtCustomOp *);
int gp_op_default(const OrtCustomOp *, size_t);
OrtStatus *gp_op_create(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
void gp_op_destroy(void *);

#define GP_OP(name, kernel)                          \
  {                                                  \
    {                                                \
        .version = ORT_API_VERSION,                  \
        .GetName = gp_op_name,                       \
        .GetExecutionProviderType = gp_op_provider,  \
        .GetInputType = gp_op_input_type,            \
        .GetInputTypeCount = gp_op_input_count,      \
        .GetOutputType = gp_op_output_type,          \
        .GetOutputTypeCount = gp_op_output_count,    \
        .KernelDestroy = gp_op_destroy,              \
        .GetInputCharacteristic = gp_op_default,     \
        .GetOutputCharacteristic = gp_op_default,    \
        .GetInputMemoryType = gp_op_default,         \
        .CreateKernelV2 = gp_op_create,              \
        .KernelComputeV2 = GP_EXTERN(gp_op_compute), \
    },                                               \
        name, &kernel                                \
  }
