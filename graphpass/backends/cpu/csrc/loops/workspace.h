/* A workspace holds the buffers of one task, in one allocation. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "view.h"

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

static int64_t gp_total_floats(const gp_buffer *buffers, int count) {
  int64_t floats = 0;
  for (int i = 0; i < count; i++) floats += gp_with_guard(buffers[i].floats);
  return floats;
}

static void gp_lay_out(float *next, const gp_buffer *buffers, int count) {
  for (int i = 0; i < count; i++) {
    float *start = next;
    memcpy(buffers[i].pointer, &start, sizeof start);
    next += gp_with_guard(buffers[i].floats);
    gp_poison(start + buffers[i].floats, next);
  }
}

/* A call keeps the buffers that its tasks share on the heap, as their own workspaces fill the
 * stack. */
typedef void *gp_heap;

/* Lays the buffers out in order, from the start of a cache line. Returns whether there was the
 * memory, which has to be freed. */
static bool gp_heap_open(gp_heap *heap, const gp_buffer *buffers, int count) {
  *heap = malloc(gp_total_floats(buffers, count) * sizeof(float) + GP_LINE_BYTES);
  if (*heap) gp_lay_out((float *)gp_round_up((uintptr_t)*heap, GP_LINE_BYTES), buffers, count);
  return *heap;
}

/* Does the same for a task, on the stack if the buffers are small. */
static bool gp_workspace_open(gp_workspace *workspace, const gp_buffer *buffers, int count) {
  if (gp_total_floats(buffers, count) > GP_STACK_FLOATS)
    return gp_heap_open(&workspace->heap, buffers, count);
  workspace->heap = NULL;
  gp_lay_out(workspace->stack, buffers, count);
  return true;
}

static void gp_workspace_close(gp_workspace *workspace) { free(workspace->heap); }
