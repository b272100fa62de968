/* The library's entry point, and the callbacks through which onnxruntime sees a kernel. */
#pragma once

#include <stdlib.h>

#include "cpu.h"
#include "driver.h"

/* Tells a library of ours, and its format, from any other file with the same name. */
__attribute__((visibility("default"))) const char graphpass_kernel_library_1 = 1;

typedef struct {
  const OrtApi *api;
  const gp_kernel *kernel;
} gp_state;

static const gp_kernel *gp_kernel_of(const OrtCustomOp *op) { return ((const gp_op *)op)->kernel; }

const char *gp_op_name(const OrtCustomOp *op) { return gp_kernel_of(op)->name; }

const char *gp_op_provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }

int gp_op_input_type(const OrtCustomOp *op, size_t index) {
  return gp_kernel_of(op)->inputs.items[index];
}

size_t gp_op_input_count(const OrtCustomOp *op) { return gp_kernel_of(op)->inputs.count; }

int gp_op_output_type(const OrtCustomOp *op, size_t index) {
  return gp_kernel_of(op)->outputs.items[index].type;
}

size_t gp_op_output_count(const OrtCustomOp *op) { return gp_kernel_of(op)->outputs.count; }

/* Every operand is required, and in the provider's own memory. */
int gp_op_default(const OrtCustomOp *op, size_t index) { return 0; }

OrtStatus *gp_op_create(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                        void **result) {
  gp_state *state = *result = malloc(sizeof *state);
  if (!state) return api->CreateStatus(ORT_INVALID_ARGUMENT, "out of memory");
  *state = (gp_state){api, gp_kernel_of(op)};
  return NULL;
}

OrtStatus *gp_op_compute(void *opaque, OrtKernelContext *context) {
  const gp_state *state = opaque;
  return gp_run(state->api, context, state->kernel);
}

void gp_op_destroy(void *state) { free(state); }

/* Where nothing is registered, onnxruntime runs the function bodies in the model. */
__attribute__((visibility("default"))) OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                                    const OrtApiBase *base) {
  const OrtApi *api = base->GetApi(ORT_API_VERSION);
  if (!api || !gp_cpu_is_capable()) return NULL;
  /* The domain must outlive every session, and no callback tells when that is. */
  OrtCustomOpDomain *domain;
  ORT_TRY(api->CreateCustomOpDomain(gp_domain, &domain));
  for (int i = 0; i < gp_op_count; i++) ORT_TRY(api->CustomOpDomain_Add(domain, &gp_ops[i].ort));
  return api->AddCustomOpDomain(options, domain);
}
