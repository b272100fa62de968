/* What the stand-in for the driver shares with the kernels that it runs. */
#pragma once

#include <stdbool.h>

#if defined(__cplusplus)
extern "C" {
#endif

typedef struct {
  void (*run_thread)(void **arguments);
  bool is_wide, reduces;
  int operands;
} host_entry;

typedef struct {
  unsigned x, y;
} host_dim;

extern host_dim threadIdx, blockIdx, blockDim;

void host_barrier(void);
float host_shuffle_xor(unsigned lanes, float x, int mask);

/* Runs the block `blockIdx`. Returns false if some of its threads wait for ever. */
bool host_run_block(const host_entry *, void **arguments);

#if defined(__cplusplus)
}
#endif
