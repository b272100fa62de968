/* A workspace holds the buffers of one task, in one allocation. */
#pragma once

#include "ort/call.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define GP_SANITIZED
#endif
#endif

#if defined(GP_SANITIZED) || defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>

/* A poisoned gap after each buffer shows an overrun into the next. */
enum { GP_GUARDS_BUFFERS = 1, GP_STACK_FLOATS = 1, GP_GUARD_FLOATS = 4 * GP_LINE_FLOATS };

static int64_t gp_with_guard(int64_t floats) {
  return gp_round_up(floats, GP_LINE_FLOATS) + GP_GUARD_FLOATS;
}

static void gp_poison(const float *from, const float *end) {
  __asan_poison_memory_region(from, (end - from) * sizeof(float));
}
#else
/* In a fragmented heap, malloc takes as long as a small product. */
enum { GP_GUARDS_BUFFERS = 0, GP_STACK_FLOATS = 1 << 14 };

static int64_t gp_with_guard(int64_t floats) { return floats; }

static void gp_poison(const float *from, const float *end) {}
#endif

typedef struct {
  void *heap;
  _Alignas(GP_LINE_BYTES) float stack[GP_STACK_FLOATS];
} gp_workspace;

typedef struct {
  void *pointer; /* the address of the pointer that is to be set */
  int64_t floats;
} gp_buffer;

#define GP_COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

/* The count includes the space for reaching the start of a cache line. */
static size_t gp_total_bytes(const gp_buffer *buffers, int count) {
  int64_t floats = 0;
  for (int i = 0; i < count; i++) floats += gp_with_guard(buffers[i].floats);
  return floats * sizeof(float) + GP_LINE_BYTES;
}

/* Lays the buffers out in order, from the start of a cache line. Returns whether there was the
 * memory. */
static bool gp_lay_out(void *memory, const gp_buffer *buffers, int count) {
  float *next = (float *)gp_round_up((uintptr_t)memory, GP_LINE_BYTES);
  for (int i = 0; memory && i < count; i++) {
    float *start = next;
    memcpy(buffers[i].pointer, &start, sizeof start);
    next += gp_with_guard(buffers[i].floats);
    gp_poison(start + buffers[i].floats, next);
  }
  return memory;
}

/* A call keeps the buffers that its tasks share on the heap, as their own workspaces fill the
 * stack. */
static OrtStatus *gp_allocate_buffers(const gp_call *call, const gp_buffer *buffers, int count) {
  void *memory = gp_allocate(call, gp_total_bytes(buffers, count));
  return gp_lay_out(memory, buffers, count) ? NULL : gp_out_of_memory(call);
}

/* A task has its buffers on the stack if they are small. Returns whether there was the memory. */
static bool gp_workspace_open(gp_workspace *workspace, const gp_buffer *buffers, int count) {
  const size_t bytes = gp_total_bytes(buffers, count);
  const bool is_small =
      bytes <= sizeof workspace->stack + GP_LINE_BYTES; /* The stack is aligned. */
  workspace->heap = is_small ? NULL : malloc(bytes);
  return gp_lay_out(is_small ? workspace->stack : workspace->heap, buffers, count);
}

/* Does the same for a task whose work no other would do, and so fails the call without memory. */
static bool gp_workspace_require(const gp_call *call, gp_workspace *workspace,
                                 const gp_buffer *buffers, int count) {
  if (gp_workspace_open(workspace, buffers, count)) return true;
  call->memory->has_run_out = true;
  return false;
}

static void gp_workspace_close(gp_workspace *workspace) { free(workspace->heap); }
