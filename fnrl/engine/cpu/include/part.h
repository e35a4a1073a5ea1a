// One thread's part of a large loop. `team.h` has the threads.
// Parts differ in which elements they compute and never in how, so their number changes no bits.
#pragma once
#include <time.h>

#include "vector.h"

constexpr int MOST_THREADS = 32;

struct Range { i64 first, last; };

struct Part {
  i64 index = 0, count = 1;

  LAMBDA Range of(i64 units) const { return {units * index / count, units * (index + 1) / count}; }

  // Of a grid: whole rows, unless whole columns come out more even. Elementwise loops share rows
  // too, so a thread then finds its own results in its cache.
  struct Block { Range rows, columns; };
  LAMBDA Block of(i64 rows, i64 columns) const {
    if (rows % count == 0 || rows >= 8 * count || rows > columns) return {of(rows), {0, columns}};
    return {{0, rows}, of(columns)};
  }
};

using Job = void (*)(const void* data, Part);
struct Team { void (*share)(Team*, Job, const void* data, i64 most); };

// Calls `loop(part)` for each of at `most` parts, and returns when all are done.
template <class F> INLINE void share(const i64* words, i64 most, const F& loop) {
  Job job = [](const void* data, Part part) {
    const F in_registers = *(const F*)data;
    in_registers(part);
  };
  asm("" : "+r"(job));  // so that one thread runs the same instructions as many, not an inlined copy
  if (Team* team = (Team*)words[2]) team->share(team, job, &loop, most);
  else job(&loop, {});
}

static i64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000l + now.tv_nsec;
}

// Denormals are flushed while this lives: Adam's moments decay into them, and they are slow.
struct FlushDenormals {
#if defined(__x86_64__)
  unsigned saved = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }
#endif
};
