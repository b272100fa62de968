/* The library's entry point, and the callbacks through which onnxruntime sees a kernel. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "isa/features.h"
#include "kernel.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static long gp_core_count(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }
#else
#include <unistd.h>

static long gp_core_count(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif

#define GP_DECLARE(arch, ...) extern const gp_library gp_library_##arch;
GP_ARCHES(GP_DECLARE)
GP_DEVICES(GP_DECLARE)

/* GP_ARCHES lists the fastest first, each with the features that it is compiled for. */
static const gp_library *gp_best_library(void) {
  const unsigned features = gp_cpu_features();
#define GP_TRY(arch, required) \
  if (gp_has_all(features, required)) return &gp_library_##arch;
  GP_ARCHES(GP_TRY)
  return NULL;
}

/* Lets a caller tell why the function bodies would run. */
GP_EXPORTED int graphpass_runs_on_this_cpu(void) { return gp_best_library() != NULL; }

static const gp_kernel *gp_kernel_of(const OrtCustomOp *op) { return ((const gp_op *)op)->kernel; }

const char *gp_op_name(const OrtCustomOp *op) { return ((const gp_op *)op)->name; }

const char *gp_op_provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }

int gp_op_input_type(const OrtCustomOp *op, size_t index) {
  return gp_kernel_of(op)->inputs.items[index].onnx;
}

size_t gp_op_input_count(const OrtCustomOp *op) { return gp_kernel_of(op)->inputs.count; }

int gp_op_output_type(const OrtCustomOp *op, size_t index) {
  return gp_kernel_of(op)->outputs.items[index].type.onnx;
}

size_t gp_op_output_count(const OrtCustomOp *op) { return gp_kernel_of(op)->outputs.count; }

/* Every operand is required, and in the provider's own memory. */
int gp_op_default(const OrtCustomOp *op, size_t index) { return 0; }

/* Only the entry point learns the version of onnxruntime. It notes the interface itself and not a
 * flag, since a process may hold an older onnxruntime too. */
static const OrtApi *_Atomic gp_api_that_lends_shapes;

/* Asking for an interface that is too new would print an error. */
static void gp_note_version(const OrtApiBase *base) {
  const char *version = base->GetVersionString();
  if (strncmp(version, "1.", 2)) return;
  int minor = 0; /* strtol and sscanf can tie a library to a recent glibc. */
  for (const char *digit = version + 2; *digit >= '0' && *digit <= '9'; digit++)
    minor = 10 * minor + *digit - '0';
  if (minor >= ORT_SHAPE_REFERENCE_VERSION)
    gp_api_that_lends_shapes = base->GetApi(ORT_SHAPE_REFERENCE_VERSION);
}

OrtStatus *gp_op_create(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                        void **result) {
  gp_state *state = malloc(sizeof *state);
  *result = state;
  if (!state) return api->CreateStatus(ORT_FAIL, "out of memory");
  const long cores = gp_core_count();
  *state = (gp_state){.api = api,
                      .kernel = gp_kernel_of(op),
                      .cores = cores < 1 ? 1 : cores,
                      .has_dot_product = gp_cpu_features() & GP_BYTE_DOT,
                      .lends_shapes = api == gp_api_that_lends_shapes};
  return NULL;
}

void gp_op_destroy(void *state) { free(state); }

static OrtStatus *gp_add_ops(const OrtApi *api, OrtCustomOpDomain *domain, const char *name,
                             const gp_library *library) {
  const unsigned features = gp_cpu_features();
  for (const gp_op *op = library->items; op < library->items + library->count; op++) {
    const bool is_met = !op->kernel->needs || op->kernel->needs & features;
    if (is_met && !strcmp(op->domain, name)) ORT_TRY(api->CustomOpDomain_Add(domain, &op->ort));
  }
  return NULL;
}

/* onnxruntime refuses a domain that the options have already. Its name is a hash of its kernels, so
 * an earlier library has the same ones, and has left an entry that says so. The entry holds the
 * address of the options, since those that a session hands back keep entries but lose domains. */
static OrtStatus *gp_add_domain(const OrtApi *api, OrtSessionOptions *options, const char *name,
                                const gp_library *library) {
  char address[32], earlier[32] = "";
  size_t size = sizeof earlier;
  int has_entry;
  snprintf(address, sizeof address, "%p", (void *)options);
  ORT_TRY(api->HasSessionConfigEntry(options, name, &has_entry));
  if (has_entry) ORT_TRY(api->GetSessionConfigEntry(options, name, earlier, &size));
  if (!strcmp(address, earlier)) return NULL;
  /* The domain must outlive every session, and no callback tells when that is. */
  OrtCustomOpDomain *domain;
  ORT_TRY(api->CreateCustomOpDomain(name, &domain));
  ORT_TRY(gp_add_ops(api, domain, name, library));
#define GP_ADD(device) ORT_TRY(gp_add_ops(api, domain, name, &gp_library_##device));
  GP_DEVICES(GP_ADD)
  ORT_TRY(api->AddCustomOpDomain(options, domain));
  return api->AddSessionConfigEntry(options, name, address);
}

/* Where nothing is registered, onnxruntime runs the function bodies in the model. */
GP_EXPORTED OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  const OrtApi *api = base->GetApi(ORT_API_VERSION);
  const gp_library *library = gp_best_library();
  gp_note_version(base);
  for (int i = 0; api && library && i < library->count; i++)
    ORT_TRY(gp_add_domain(api, options, library->items[i].domain, library));
  return NULL;
}

#if defined(GP_TRACING)
enum { GP_MAX_TRACES = 64 };

static const char *_Atomic gp_traces[GP_MAX_TRACES];

void gp_trace(const char *variant) {
  for (int i = 0; i < GP_MAX_TRACES; i++) {
    const char *held = NULL;
    if (atomic_compare_exchange_strong(&gp_traces[i], &held, variant) || held == variant) return;
  }
}

/* Returns a variant that has run and forgets it, or returns NULL if there is none left. */
GP_EXPORTED const char *graphpass_take_trace(void) {
  for (int i = 0; i < GP_MAX_TRACES; i++) {
    const char *variant = atomic_exchange(&gp_traces[i], NULL);
    if (variant) return variant;
  }
  return NULL;
}
#endif
