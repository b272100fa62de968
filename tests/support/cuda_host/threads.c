/* Each thread of a block is a coroutine, which runs until it has to wait for others.
 *
 * So threads drift as far apart as their barriers allow. Every other block runs them backwards, and
 * a missing barrier thus gives a wrong result whichever thread it should have held up. */
#include <stdlib.h>
#include <ucontext.h>

#include "entry.h"
#include "launch.h"

enum { STACK_BYTES = 1 << 16 };

typedef struct {
  unsigned arrived, passes;
} barrier;

typedef struct {
  ucontext_t context;
  const barrier *waits_at; /* until it has been passed more often than this: */
  unsigned passes;
  bool is_done;
} thread;

host_dim threadIdx, blockIdx, blockDim;

static _Alignas(16) char stacks[GP_MAX_THREADS][STACK_BYTES];
static thread threads[GP_MAX_THREADS];
static barrier of_block, of_warps[GP_MAX_THREADS / GP_WARP];
static ucontext_t scheduler;
static const host_entry *entry;
static void **arguments;
static unsigned current;

static void enter(unsigned number) {
  current = number;
  threadIdx = (host_dim){number % blockDim.x, number / blockDim.x};
}

static void wait_at(barrier *b, unsigned count) {
  if (!entry->reduces) abort();
  if (++b->arrived == count) *b = (barrier){0, b->passes + 1};
  else threads[current].waits_at = b;
  threads[current].passes = b->passes;
  /* The last to arrive waits its turn too, or it would always be ahead of the others. */
  swapcontext(&threads[current].context, &scheduler);
}

void host_barrier(void) { wait_at(&of_block, blockDim.x * blockDim.y); }

float host_shuffle_xor(unsigned lanes, float x, int mask) {
  static float offered[2][GP_MAX_THREADS]; /* A thread may offer again before the others took. */
  if (lanes != ~0u || mask >= GP_WARP) abort();
  barrier *warp = &of_warps[current / GP_WARP];
  float *slots = offered[warp->passes % 2];
  slots[current] = x;
  wait_at(warp, GP_WARP);
  return slots[current ^ mask];
}

static void start_thread(void) {
  entry->run_thread(arguments);
  threads[current].is_done = true;
}

static bool can_run(const thread *t) {
  return !t->is_done && (!t->waits_at || t->waits_at->passes != t->passes);
}

/* Runs one warp until all of it waits for other warps. Returns whether it did anything. */
static bool run_warp(unsigned warp) {
  bool has_run = false;
  for (bool goes_on = true; goes_on; has_run |= goes_on) {
    goes_on = false;
    for (unsigned lane = 0; lane < GP_WARP; lane++) {
      enter(warp * GP_WARP + (blockIdx.x % 2 ? GP_WARP - 1 - lane : lane));
      if (!can_run(&threads[current])) continue;
      threads[current].waits_at = NULL;
      swapcontext(&scheduler, &threads[current].context);
      goes_on = true;
    }
  }
  return has_run;
}

bool host_run_block(const host_entry *to_run, void **its_arguments) {
  const unsigned count = blockDim.x * blockDim.y, warps = count / GP_WARP;
  entry = to_run;
  arguments = its_arguments;
  for (unsigned number = 0; number < count; number++) {
    thread *t = &threads[number];
    t->waits_at = NULL;
    t->is_done = false;
    if (!entry->reduces) { /* It never waits, so it needs no stack of its own. */
      enter(number);
      start_thread();
      continue;
    }
    getcontext(&t->context);
    t->context.uc_stack = (stack_t){.ss_sp = stacks[number], .ss_size = STACK_BYTES};
    t->context.uc_link = &scheduler;
    makecontext(&t->context, start_thread, 0);
  }
  for (bool goes_on = entry->reduces; goes_on;) {
    goes_on = false;
    for (unsigned n = 0; n < warps; n++) goes_on |= run_warp(blockIdx.x % 2 ? warps - 1 - n : n);
  }
  for (unsigned number = 0; number < count; number++)
    if (!threads[number].is_done) return false;
  return true;
}
