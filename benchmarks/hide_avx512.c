/* Preloaded on Linux, this hides AVX-512 and AVX-VNNI from Python and from gcc's -march=native, so
 * that both onnxruntime and graphpass choose plain AVX2. It needs the CPU flag cpuid_fault. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allow_cpuid(int is_allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer_cpuid(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) abort();
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && part == 0) {
    b &=
        ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG |
           bit_AVX512VPOPCNTDQ);
    d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
  }
  if (leaf == 7 && part == 1) {
    a &= ~(bit_AVXVNNI | bit_AVX512BF16);
    d = 0; /* It has only later extensions, such as AVX-VNNI-INT8 and AVX10. */
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

/* The compiler proper has a handler of its own, so only its driver takes part. */
__attribute__((constructor)) static void start(void) {
  const char *name = program_invocation_short_name;
  if (strncmp(name, "python", 6) && strcmp(name, "cc") && strcmp(name, "gcc")) return;
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO},
            NULL);
  if (allow_cpuid(0)) abort();
}
