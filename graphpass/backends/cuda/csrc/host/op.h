/* A kernel as an op of onnxruntime's CUDA provider. */
#pragma once

#include "kernel.h"

/* These are the `parameters` of its description. */
typedef struct {
  const char *name;            /* its entry points start with this */
  int lanes;                   /* the elements in a vector */
  GP_LIST(char *const) images; /* its code for each kind of GPU, and last as PTX */
} gp_cuda_parameters;

const char *gp_cuda_provider(const OrtCustomOp *);
OrtStatus *gp_cuda_create(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
OrtStatus *gp_cuda_compute(void *, OrtKernelContext *);
void gp_cuda_destroy(void *);

#define GP_CUDA_OP(domain, name, kernel)                                              \
  GP_OP_WITH(domain, name, kernel, gp_cuda_provider, gp_cuda_create, gp_cuda_compute, \
             gp_cuda_destroy)
