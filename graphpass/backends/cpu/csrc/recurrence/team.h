/* A team works through rounds of the same items, each round after all of the one before.
 *
 * onnxruntime may start a task late, or only once another has ended. So items are claimed and not
 * dealt out, and a member waits only for items that a running thread is at. One that is alone does
 * everything. */
#pragma once

#include <stdatomic.h>

#include "view.h"

#if defined(_WIN32)
__declspec(dllimport) int SwitchToThread(void); /* windows.h would take many names of ours */
#define gp_yield SwitchToThread
#else
#include <sched.h>
#define gp_yield sched_yield
#endif

enum { GP_SPINS_BEFORE_YIELD = 1 << 10 };

/* A counter has a cache line to itself. */
typedef struct {
  _Alignas(GP_LINE_BYTES) _Atomic int64_t count;
} gp_counter;

typedef struct {
  int64_t rounds, items;
  gp_counter *claims; /* for each item, the rounds in which it has been claimed */
  gp_counter members, finished;
} gp_team;

typedef void gp_team_work(void *argument, int64_t round, int64_t item);

static bool gp_team_is_done(gp_team *team) {
  return team->finished.count == team->rounds * team->items;
}

static bool gp_team_claim(gp_team *team, int64_t round, int64_t item) {
  _Atomic int64_t *claims = &team->claims[item].count;
  return *claims == round && atomic_compare_exchange_strong(claims, &round, round + 1);
}

/* Returns the round that is under way once this one is over. */
static int64_t gp_team_wait(gp_team *team, int64_t round) {
  for (int64_t spins = 0; team->finished.count < (round + 1) * team->items; spins++) {
    /* The thread that is at the last item may be waiting for this core. */
    if (spins > GP_SPINS_BEFORE_YIELD) gp_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  return team->finished.count / team->items;
}

/* A member has the same share in every round, and turns around after each, so it starts with what
 * is still in its cache. Then it takes what others have not reached, from the end of their shares.
 */
static void gp_team_join(gp_team *team, gp_team_work *work, void *argument) {
  const int64_t member = team->members.count++, items = team->items;
  for (int64_t round = team->finished.count / items; round < team->rounds;
       round = gp_team_wait(team, round)) {
    int64_t members = team->members.count, done = 0;
    int64_t first = items * member / members, share = items * (member + 1) / members - first;
    for (int64_t turn = 0; turn < items; turn++) {
      int64_t forwards = turn < share ? turn : items + share - 1 - turn;
      int64_t item = (first + (round % 2 ? items + share - 1 - forwards : forwards)) % items;
      if (!gp_team_claim(team, round, item)) continue;
      work(argument, round, item);
      done++;
    }
    team->finished.count += done;
  }
}
