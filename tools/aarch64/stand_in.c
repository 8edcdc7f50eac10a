// Takes the place of an Arm program that has been renamed to NAME.aarch64, and runs it under qemu.
// So programs can start each other on a system that has no binfmt_misc entry for Arm. It is linked
// statically, because LD_PRELOAD names Arm libraries.
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char** words) {
  char* program = NULL;
  if (asprintf(&program, "%s.aarch64", realpath("/proc/self/exe", NULL)) < 0) err(126, "asprintf");
  char** command = calloc((size_t)count + 10, sizeof *command);
  char** next = command;
  char* const options[] = {QEMU, "-L", ROOT, "-0", words[0]};
  for (size_t at = 0; at < sizeof options / sizeof *options; ++at) *next++ = options[at];
  // It is for the program, and qemu's own loader would complain of it.
  const char* preloads = getenv("LD_PRELOAD");
  if (preloads != NULL) {
    *next++ = "-E";
    if (asprintf(next++, "LD_PRELOAD=%s", preloads) < 0) err(126, "asprintf");
    unsetenv("LD_PRELOAD");
  }
  *next++ = program;
  for (int at = 1; at < count; ++at) *next++ = words[at];
  execv(QEMU, command);
  err(126, "cannot run %s", QEMU);
}
