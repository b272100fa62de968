/* The description of a kernel, which generated code fills in and hand-written code reads. It
 * mirrors the kernel IR in graphpass/kernels/loop.py. */
#pragma once

#include <stdbool.h>

#include "ort/api.h"

/* One library may hold the same code for several instruction sets, each with its own GP_ARCH. So a
 * function that another unit calls has that as a suffix. */
#define GP_PASTE(name, arch) name##_##arch
#define GP_SUFFIXED(name, arch) GP_PASTE(name, arch)
#define GP_EXTERN(name) GP_SUFFIXED(name, GP_ARCH)

#if defined(_WIN32)
#define GP_EXPORTED __declspec(dllexport)
#else
#define GP_EXPORTED __attribute__((visibility("default")))
#endif

/* In a build with -DGP_TRACING, a test can ask which algorithms have run: see ort/entry.c. */
#if defined(GP_TRACING)
void gp_trace(const char *variant);
#else
#define gp_trace(variant) ((void)0)
#endif

enum { GP_MAX_RANK = 12, GP_MAX_ITEM_BYTES = 8, GP_MAX_HOISTED = 8 };

#define GP_LIST(type)  \
  struct {             \
    int count;         \
    const type *items; \
  }

typedef GP_LIST(int) gp_indices;

/* A row of the table of element types, which is in graphpass/kernels/types.py. */
typedef struct {
  int onnx; /* its number in ONNX */
  int bytes;
} gp_type;

typedef enum { GP_WHOLE, GP_GIVEN, GP_EQUAL, GP_LAST_SHORTER } gp_split_mode;

/* An input, or one piece of it once it is broadcast with the `source` inputs. */
typedef struct {
  int input;
  int added_axes; /* of size 1, after the last */
  gp_split_mode split_mode;
  gp_indices source;
  int axis;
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

/* A costly value that only some of the loads go into, and that may so be smaller than a store. */
typedef struct {
  /* This takes the kernel's loads, one store for the value, and the hoistable values before it. */
  void (*row)(const gp_stream *streams, int64_t count);
  gp_indices loads; /* those that it reads */
} gp_hoistable;

typedef struct {
  unsigned hoisted; /* a bit for each hoistable value that is read from a stream after the stores */
  bool is_across;   /* whether each lane has a row of its own, with an element in each vector */
} gp_row_mode;

typedef struct gp_call gp_call;

typedef struct {
  /* This is the family's hand-written half. */
  OrtStatus *(*run)(gp_call *);
  /* This is the generated half. It takes the loads and then the stores, and computes `count`
   * elements. Fewer than a vector still read and write a whole one. */
  void (*row)(const gp_stream *streams, int64_t count);
  /* This is the general form of `row`, for a kernel that has row axes or hoistable values. */
  void (*row_in_mode)(const gp_stream *streams, int64_t count, gp_row_mode);
  GP_LIST(gp_hoistable) hoistable;
  int row_axes; /* how many of the last axes `row` reduces over, and so has to get at once */
  int cost;     /* of one element, in loads */
  GP_LIST(gp_type) inputs;
  GP_LIST(gp_load) loads;
  GP_LIST(gp_indices) stores; /* for each, the loads whose shapes broadcast to its shape */
  GP_LIST(gp_output) outputs;

  /* An anchor is computed from the inputs `operands`, which has -1 in the slot of an absent one.
   * Loads see its result as one input more. */
  gp_indices operands;
  const void *parameters; /* the struct that the family's header declares */

  unsigned needs; /* If this is not 0, only a CPU with one of these features gets the kernel. */
} gp_kernel;

typedef struct {
  OrtCustomOp ort;
  const char *domain, *name;
  const gp_kernel *kernel;
} gp_op;

typedef GP_LIST(gp_op) gp_library; /* the ops of each domain lie together */

OrtStatus *GP_EXTERN(gp_op_compute)(void *state, OrtKernelContext *);

typedef struct {
  const OrtApi *api;
  const gp_kernel *kernel;
  int cores;
  bool has_dot_product; /* asking the CPU is too slow for each call, in a virtual machine */
  bool lends_shapes;    /* whether `api` is new enough to give a tensor's dims where they lie */
  /* onnxruntime does not tell its number of threads, so a node counts those that work on it. */
  _Atomic int threads_seen;
  _Atomic unsigned calls;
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

#define GP_OP_WITH(op_domain, op_name, op_kernel, provider, create, compute, destroy) \
  {                                                                                   \
    .domain = op_domain, .name = op_name, .kernel = &op_kernel,                       \
    .ort = {                                                                          \
        .version = ORT_API_VERSION,                                                   \
        .GetName = gp_op_name,                                                        \
        .GetExecutionProviderType = provider,                                         \
        .GetInputType = gp_op_input_type,                                             \
        .GetInputTypeCount = gp_op_input_count,                                       \
        .GetOutputType = gp_op_output_type,                                           \
        .GetOutputTypeCount = gp_op_output_count,                                     \
        .KernelDestroy = destroy,                                                     \
        .GetInputCharacteristic = gp_op_default,                                      \
        .GetOutputCharacteristic = gp_op_default,                                     \
        .GetInputMemoryType = gp_op_default,                                          \
        .CreateKernelV2 = create,                                                     \
        .KernelComputeV2 = compute,                                                   \
    }                                                                                 \
  }

#define GP_OP(domain, name, kernel)                                                        \
  GP_OP_WITH(domain, name, kernel, gp_op_provider, gp_op_create, GP_EXTERN(gp_op_compute), \
             gp_op_destroy)
