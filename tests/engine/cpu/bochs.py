"""Runs a phase on an emulated Sapphire Rapids, which has AVX-512, its bfloat16 products and AMX.

It needs Bochs 3.0 or later, built with AMX. There is no system in the machine: its ROM enters long
mode and jumps to the phase, which prints its tensors on a port.
"""

import ctypes
import struct
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from fnrl.engine.cpu.build import build

BOCHS = "bochs"
CODE, DATA, ARENA, STACK = 0x20_0000, 0x100_0000, 0x400_0000, 0xF00_0000
ROM = f"""
.code16
start: cli; in $0x92, %al; or $2, %al; out %al, $0x92
  movl $0x2003, 0x1000; movl $0x3003, 0x2000  # page tables, with 1 GB mapped to itself
  mov $0x83, %eax; xor %bx, %bx
1: mov %eax, 0x3000(%bx); add $0x200000, %eax; add $8, %bx; cmp $4096, %bx; jne 1b
  mov $0x1000, %eax; mov %eax, %cr3; mov $0x40620, %eax; mov %eax, %cr4
  mov $0xc0000080, %ecx; rdmsr; or $0x100, %eax; wrmsr
  lgdtl %cs:(pointer - start); mov $0x80000023, %eax; mov %eax, %cr0
  ljmpl $8, $0xf0000 + wide - start
.code64
wide: xor %ecx, %ecx; xor %edx, %edx; mov $0x600e7, %eax; xsetbv  # AVX-512's and AMX's state
  mov ${STACK - 8}, %esp; mov ${CODE}, %eax; jmp *%rax
.align 8
table: .quad 0, 0x00af9b000000ffff
pointer: .word 15; .long 0xf0000 + table - start
.org 0xfff0
.code16
  ljmp $0xf000, $0
.org 0x10000
"""
MAIN = f"""
extern "C" void* memcpy(void* to, const void* from, unsigned long n) {{
  void* at = to;
  asm volatile("rep movsb" : "+D"(at), "+S"(from), "+c"(n) : : "memory");
  return to;
}}
extern "C" void* memset(void* to, int byte, unsigned long n) {{
  void* at = to;
  asm volatile("rep stosb" : "+D"(at), "+c"(n) : "a"(byte) : "memory");
  return to;
}}
extern "C" int clock_gettime(clockid_t, timespec*) noexcept {{ return 0; }}
static void print(short port, const char* bytes, i64 count) {{
  asm volatile("rep outsb" : "+S"(bytes), "+c"(count) : "d"(port) : "memory");
}}
extern "C" __attribute__((section(".first"))) void _start() {{
  const Plan* plan = (Plan*){DATA};
  char *data[plan->count], *next = (char*)&plan->slots[plan->count];
  for (i64 i = 0; i < plan->count; ++i) data[i] = next, next += plan->slots[i].extent;
  run(plan, data, (char*){ARENA}, false);
  print(0xe9, "RESULTS", 7);
  print(0xe9, data[0], next - data[0]);
  print(0x8900, "Shutdown", 8);
}}
"""
PLACES = f"SECTIONS {{ .all {CODE} : {{ *(.first) *(.text* .rodata* .data* .got* .bss*) }} }}"
SETTINGS = f"""
cpu: model=sapphire_rapids, reset_on_triple_fault=0
memory: guest=256, host=256, block_size=8192  # an image must lie within one block
romimage: file=rom.bin
vgaromimage: file=rom.bin
optramimage1: file=phase.bin, address={CODE:#x}
optramimage2: file=data.bin, address={DATA:#x}
display_library: nogui
port_e9_hack: enabled=1
"""


def load(source, compiler):
    """In place of `build.load`."""
    for name, text in {"rom.s": ROM, "bochsrc": SETTINGS, "phase.ld": PLACES}.items():
        Path(name).write_text(text)
    flags = "-static", "-nostdlib", "-fno-stack-protector", "-Wl,-T,phase.ld,--build-id=none"
    build(source + MAIN, Path("phase").absolute(), compiler, *flags)
    subprocess.run(["as", "rom.s", "-o", "rom"], check=True)
    for name, part in {"rom": ".text", "phase": ".all"}.items():
        subprocess.run(["objcopy", "-O", "binary", "-j", part, name, f"{name}.bin"], check=True)
    return SimpleNamespace(run=partial(_run, Path("phase.bin").read_bytes())), False


def _run(program, plan, pointers, _arena, masked):
    assert not masked
    extents = plan[6::4]
    slots = list(zip(struct.unpack(f"{len(extents)}P", pointers), extents, strict=True))
    Path("phase.bin").write_bytes(program)
    Path("data.bin").write_bytes(b"".join([bytes(plan), *(ctypes.string_at(*x) for x in slots)]))
    done = subprocess.run([BOCHS, "-q"], stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    _, mark, memory = done.stdout.partition(b"RESULTS")
    assert mark, done.stderr.decode(errors="replace")[-3000:]
    for address, extent in slots:
        ctypes.memmove(address, memory[:extent], extent)
        memory = memory[extent:]
    return -1
