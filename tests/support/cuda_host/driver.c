/* A stand-in for libcuda.so.1 that checks each launch, and then runs it on the host.
 *
 * An image is the path of a library with the kernel's source, compiled for the host. Memory comes
 * from the heap in exact sizes, so AddressSanitizer sees every access beyond it. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"
#include "launch.h"

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NO_BINARY = 209, NOT_FOUND = 500 };
enum { MOST_ALLOCATIONS = 4096, ALIGNMENT = 256 };

#define REQUIRE(condition)                 \
  do {                                     \
    if (!(condition)) {                    \
      complaint = "not true: " #condition; \
      return INVALID_VALUE;                \
    }                                      \
  } while (0)

static struct {
  char *start;
  size_t bytes;
} allocations[MOST_ALLOCATIONS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char the_context, the_stream;
static _Thread_local void *current, *pushed_over;
static _Thread_local const char *complaint = "no error";

/* Tests read these. */
_Atomic int host_modules, host_allocations;

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int result, const char **text) { return *text = complaint, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &the_context, 0; }
int cuCtxSetCurrent(void *context) { return current = context, 0; }
int cuCtxGetCurrent(void **context) { return *context = current, 0; }
int cuCtxPushCurrent_v2(void *context) { return pushed_over = current, current = context, 0; }
int cuCtxPopCurrent_v2(void **context) { return *context = current, current = pushed_over, 0; }
int cuStreamCreate(void **stream, unsigned flags) { return *stream = &the_stream, 0; }
int cuStreamSynchronize(void *stream) { return 0; }

static bool is_on_device(const char *start, size_t bytes) {
  for (int i = 0; i < MOST_ALLOCATIONS; i++) {
    const char *own = allocations[i].start;
    if (own && own <= start && start + bytes <= own + allocations[i].bytes) return true;
  }
  return false;
}

/* Puts `new` in the place of `old`. Either may be NULL. */
static int replace_allocation(char *old, char *new, size_t bytes) {
  int i = 0;
  pthread_mutex_lock(&lock);
  while (i < MOST_ALLOCATIONS && allocations[i].start != old) i++;
  if (i < MOST_ALLOCATIONS) allocations[i].start = new, allocations[i].bytes = bytes;
  pthread_mutex_unlock(&lock);
  REQUIRE(i < MOST_ALLOCATIONS);
  host_allocations += new ? 1 : -1;
  free(old);
  return 0;
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
  REQUIRE(bytes > 0 && !posix_memalign(memory, ALIGNMENT, bytes));
  return replace_allocation(NULL, *memory, bytes);
}

int cuMemFree_v2(void *memory) { return replace_allocation(memory, NULL, 0); }

int cuMemAllocAsync(void **memory, size_t bytes, void *stream) {
  REQUIRE(stream == &the_stream);
  return cuMemAlloc_v2(memory, bytes);
}

int cuMemFreeAsync(void *memory, void *stream) {
  REQUIRE(stream == &the_stream);
  return cuMemFree_v2(memory);
}

int cuMemsetD8Async(char *to, unsigned char byte, size_t bytes, void *stream) {
  return memset(to, byte, bytes), 0;
}

int cuMemcpyHtoDAsync_v2(char *to, const char *from, size_t bytes, void *stream) {
  return memcpy(to, from, bytes), 0;
}

int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t bytes, void *stream) {
  return memcpy(to, from, bytes), 0;
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, void *stream) {
  REQUIRE(stream == &the_stream && is_on_device(to, bytes) && is_on_device(from, bytes));
  return memcpy(to, from, bytes), 0;
}

int cuModuleLoadData(void **module, const char *image) {
  if (current != &the_context) return INVALID_CONTEXT;
  complaint = "no kernel image is available for execution on the device";
  if (image[0] != '/' || !(*module = dlopen(image, RTLD_NOW))) return NO_BINARY;
  host_modules++;
  return 0;
}

int cuModuleUnload(void *module) {
  if (current != &the_context) return INVALID_CONTEXT;
  host_modules--;
  return dlclose(module);
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
  char symbol[128];
  snprintf(symbol, sizeof symbol, "%s_entry", name);
  return (*function = dlsym(module, symbol)) ? 0 : NOT_FOUND;
}

/* The axes have to give the count, and every operand has to lie within one allocation. */
#define DEFINE_CHECK(width, most_axes)                                                         \
  static int check_##width(const host_entry *entry, void **arguments) {                        \
    const gp_##width##_space *space = arguments[0];                                            \
    const gp_##width##_operand *operands = arguments[1];                                       \
    uint64_t count = 1;                                                                        \
    for (int axis = entry->reduces; axis < most_axes; axis++) count *= space->axes[axis].size; \
    REQUIRE(space->rank <= most_axes && space->count == count && count > 0);                   \
    for (int k = 0; k < entry->operands; k++) {                                                \
      uint64_t last = 0;                                                                       \
      for (int axis = 0; axis < most_axes; axis++)                                             \
        last += (uint64_t)(space->axes[axis].size - 1) * operands[k].strides[axis];            \
      REQUIRE(operands[k].data ? is_on_device(operands[k].data, last + 1) : last == 0);        \
    }                                                                                          \
    return 0;                                                                                  \
  }

DEFINE_CHECK(small, GP_SMALL_RANK)
DEFINE_CHECK(wide, GP_WIDE_RANK)

static int launch(const host_entry *entry, unsigned blocks, void **arguments) {
  const unsigned threads = blockDim.x * blockDim.y;
  REQUIRE(0 < blocks && blocks <= INT32_MAX);
  REQUIRE(0 < threads && threads <= GP_MAX_THREADS && threads % GP_WARP == 0);
  REQUIRE(blockDim.x % GP_WARP == 0 || GP_WARP % blockDim.x == 0);
  if ((entry->is_wide ? check_wide : check_small)(entry, arguments)) return INVALID_VALUE;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) REQUIRE(host_run_block(entry, arguments));
  return 0;
}

int cuLaunchKernel(const host_entry *entry, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **arguments, void **extra) {
  REQUIRE(entry && current == &the_context && stream == &the_stream);
  REQUIRE(grid_y == 1 && grid_z == 1 && block_z == 1 && !shared_bytes && !extra);
  pthread_mutex_lock(&lock);
  blockDim = (host_dim){block_x, block_y};
  const int result = launch(entry, grid_x, arguments);
  pthread_mutex_unlock(&lock);
  return result;
}
