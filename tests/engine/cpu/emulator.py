"""Runs a phase that was built for AArch64 under qemu-user, on copies of the caller's tensors."""

import ctypes
import struct
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from fnrl.engine.cpu.arena import arena
from fnrl.engine.cpu.build import build

QEMU = "qemu-aarch64"
# It reads the sizes, the plan and each slot's memory, runs the phase, and writes the slots back.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
static char* take(i64 size) {
  char* memory = (char*)malloc(size + 1);
  if (size && fread(memory, size, 1, stdin) != 1) abort();
  return memory;
}
int main() {
  const i64* sizes = (i64*)take(3 * sizeof(i64));
  const Plan* plan = (Plan*)take(sizes[0]);
  char* data[plan->count];
  for (i64 i = 0; i < plan->count; ++i) data[i] = take(plan->slots[i].extent);
  if (run(plan, data, (char*)calloc(sizes[1] + 64, 1) + 64, sizes[2]) >= 0) abort();
  for (i64 i = 0; i < plan->count; ++i) fwrite(data[i], 1, plan->slots[i].extent, stdout);
}
"""


def load(source, compiler):
    """In place of `build.load`."""
    program = Path("phase").absolute()
    build(source + MAIN, program, compiler, "-static")
    return SimpleNamespace(run=partial(_run, program)), False


def _run(program, plan, pointers, _arena, masked):
    extents = plan[6::4]
    slots = list(zip(struct.unpack(f"{len(extents)}P", pointers), extents, strict=True))
    sizes = struct.pack("3q", len(bytes(plan)), arena.size, masked)
    given = b"".join([sizes, bytes(plan), *(ctypes.string_at(*slot) for slot in slots)])
    memory = subprocess.check_output([QEMU, program], input=given)
    for address, extent in slots:
        ctypes.memmove(address, memory[:extent], extent)
        memory = memory[extent:]
    return -1
