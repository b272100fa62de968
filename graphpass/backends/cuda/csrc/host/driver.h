/* The part of NVIDIA's driver interface that the library uses. It is looked up at run time, so the
 * library also loads on a machine that has no driver. */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>

typedef int CUresult; /* 0 means success */
typedef struct CUctx *CUcontext;
typedef struct CUmod *CUmodule;
typedef struct CUfunc *CUfunction;
typedef struct CUstream *CUstream;

#define GP_DRIVER_FUNCTIONS(X)                                                             \
  X(cuGetErrorString, CUresult, const char **)                                             \
  X(cuCtxGetCurrent, CUcontext *)                                                          \
  X(cuCtxPushCurrent_v2, CUcontext)                                                        \
  X(cuCtxPopCurrent_v2, CUcontext *)                                                       \
  X(cuModuleLoadData, CUmodule *, const void *image)                                       \
  X(cuModuleGetFunction, CUfunction *, CUmodule, const char *name)                         \
  X(cuModuleUnload, CUmodule)                                                              \
  X(cuMemAllocAsync, void **, size_t bytes, CUstream)                                      \
  X(cuMemcpyDtoDAsync_v2, void *to, const void *from, size_t bytes, CUstream)              \
  X(cuMemFreeAsync, void *, CUstream)                                                      \
  X(cuLaunchKernel, CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z,         \
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream, \
    void **arguments, void **extra)

typedef struct {
#define GP_MEMBER(name, ...) CUresult (*name)(__VA_ARGS__);
  GP_DRIVER_FUNCTIONS(GP_MEMBER)
} gp_driver;

/* The driver is never closed, as it does not survive that. */
static bool gp_open_driver(gp_driver *driver) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  bool is_complete = library;
#define GP_LOOK_UP(name, ...) is_complete = is_complete && (driver->name = dlsym(library, #name));
  GP_DRIVER_FUNCTIONS(GP_LOOK_UP)
  return is_complete;
}
