// Helper threads, which take parts of one member's large loops.
//
// Each helper has a seat, where its part is offered. The caller takes any part that is still on
// offer once its own is done, so it never waits for a helper that has no core. Nothing is shared
// between two helpers, and whoever has waited for long sleeps.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "part.h"

constexpr i64 IDLE_NANOSECONDS = 400'000;  // longer than the small loops between two large ones
constexpr i64 STACK_BYTES = 8 << 20;
enum State : int { DONE, OFFERED, TAKEN, CLOSED };

struct alignas(128) Seat {
  int state = DONE, sleepers = 0;
  Job job;
  const void* data;
  Part part;
  pthread_t thread;
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

  int read() const { return __atomic_load_n(&state, __ATOMIC_SEQ_CST); }

  void post(State next) {
    __atomic_store_n(&state, next, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&changed);
  }

  bool take() {
    int offered = OFFERED;
    return __atomic_compare_exchange_n(&state, &offered, TAKEN, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
  }

  template <class F> void await(i64 patience, bool gives_way, F is_ready) {
    for (const i64 end = nanoseconds() + patience; nanoseconds() < end;) {
      for (int i = 0; i < 64; ++i) {
        if (is_ready(read())) return;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      }
      if (gives_way) sched_yield();
    }
    pthread_mutex_lock(&lock);
    __atomic_add_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
    while (!is_ready(read())) pthread_cond_wait(&changed, &lock);
    __atomic_sub_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&lock);
  }
};

struct Helpers : Team {
  i64 count = 0;
  Seat seats[MOST_THREADS - 1];
};

static void* help(void* own) {
  Seat& seat = *(Seat*)own;
  FlushDenormals flush;
  while (seat.read() != CLOSED) {
    // Giving way here makes it less likely that another process takes the core in mid-part.
    seat.await(IDLE_NANOSECONDS, true, [](int state) { return state == OFFERED || state == CLOSED; });
    if (seat.take()) seat.job(seat.data, seat.part), seat.post(DONE);
  }
  return nullptr;
}

static void share_out(Team* team, Job job, const void* data, i64 most) {
  Helpers& helpers = *(Helpers*)team;
  const i64 parts = most <= helpers.count ? most : helpers.count + 1, start = nanoseconds();
  for (i64 i = 1; i < parts; ++i) {
    Seat& seat = helpers.seats[i - 1];
    seat.job = job, seat.data = data, seat.part = {i, parts};
    seat.post(OFFERED);
  }
  job(data, {0, parts});
  const i64 patience = 20'000 + nanoseconds() - start;
  for (i64 i = 1; i < parts; ++i)
    if (Seat& seat = helpers.seats[i - 1]; seat.take()) job(data, seat.part), seat.post(DONE);
  for (i64 i = 1; i < parts; ++i)
    helpers.seats[i - 1].await(patience, false, [](int state) { return state == DONE; });
}

// It has fewer helpers if the system refuses some. They get no signals.
extern "C" Team* open_team(i64 threads) {
  auto* helpers = (Helpers*)aligned_alloc(alignof(Helpers), sizeof(Helpers));
  if (!helpers) return nullptr;
  *helpers = {{share_out}};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t every, before;
  sigfillset(&every);
  pthread_sigmask(SIG_SETMASK, &every, &before);
  for (Seat& seat : helpers->seats) {
    if (helpers->count + 1 >= threads) break;
    if (pthread_create(&seat.thread, &attributes, help, &seat)) break;
    ++helpers->count;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  return helpers;
}

extern "C" void close_team(Helpers* helpers) {
  for (i64 i = 0; i < helpers->count; ++i) helpers->seats[i].post(CLOSED);
  for (i64 i = 0; i < helpers->count; ++i) pthread_join(helpers->seats[i].thread, nullptr);
  free(helpers);
}
