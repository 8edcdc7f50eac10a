// Puts a container's first programs under `moorage wrap`. The file of `moorage cdi` names this
// library in LD_AUDIT, for two reasons. A CDI file can only replace a variable, and an image may
// have an LD_PRELOAD of its own. And the loader runs an auditor before it has loaded any of the
// program's libraries, so the program can start again with nothing done twice.
//
// It needs only functions that every glibc for CUDA has, so that it can step aside in an image that
// is too old for moorage.

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static char command[] = MOORAGE_CONTAINER_PREFIX "/bin/moorage";

/// What to give `execve` to start this process's program again.
struct Program {
  char* file;
  char** words;
};

static bool is_script(const char* path) {
  char start[2] = {0};
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool found = read(file, start, sizeof start) == 2 && start[0] == '#' && start[1] == '!';
  close(file);
  return found;
}

static struct Program own_program(char** words) {
  static char resolved[PATH_MAX];
  char* file = (char*)getauxval(AT_EXECFN);  // NOLINT(performance-no-int-to-ptr)
  if (file == NULL || access(file, X_OK) != 0) {
    // It was started from a descriptor, which has closed.
    if (readlink("/proc/self/exe", resolved, sizeof resolved - 1) < 0) resolved[0] = '\0';
    return (struct Program){resolved, words};
  }
  // The kernel has put the interpreter's words before a script's own, and would do so again.
  if (is_script(file)) {
    while (words[1] != NULL && strcmp(words[0], file) != 0) ++words;
  }
  return (struct Program){file, words};
}

/// Takes this library out of LD_AUDIT. Children then inherit what `wrap` sets, and pay nothing
/// here.
static void leave_environment(char** environment) {
  char** kept = environment;
  for (char** entry = environment; *entry != NULL; ++entry) {
    if (strncmp(*entry, "LD_AUDIT=", strlen("LD_AUDIT=")) != 0) *kept++ = *entry;
  }
  *kept = NULL;
}

/// If it cannot, the loader has printed why.
static bool can_moorage_run(char** environment) {
  const pid_t child = fork();
  if (child == 0) {
    close(STDOUT_FILENO);
    open("/dev/null", O_WRONLY);
    execve(command, (char*[]){command, "--version", NULL}, environment);
    _exit(127);
  }
  int status = 0;
  while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

/// A pool that cannot use its state directory goes on in silence, but here the cause is easy to
/// miss.
static void warn_of_another_user(void) {
  const char* state = getenv("MOORAGE_STATE_DIR");
  struct stat found;
  // The function `stat` is new in glibc 2.33.
  if (state == NULL || syscall(SYS_newfstatat, AT_FDCWD, state, &found, 0) != 0 ||
      found.st_uid == geteuid()) {
    return;
  }
  fprintf(
      stderr,
      "moorage: this container takes no commands, and takes no turns without --commons, because "
      "%s belongs to user %u and it runs as %u; run it as the user who ran `moorage cdi`\n",
      state, found.st_uid, geteuid());
}

/// Returns only if it fails.
static void become_wrap(struct Program program, char** environment) {
  size_t count = 0;
  while (program.words[count] != NULL) ++count;
  char* name = NULL;
  char* path = NULL;
  // `wrap` would look for a bare name on PATH, which `execve` did not.
  if (asprintf(&name, "--argv0=%s", *program.words[0] != '\0' ? program.words[0] : program.file) <
          0 ||
      asprintf(&path, "%s%s", strchr(program.file, '/') != NULL ? "" : "./", program.file) < 0) {
    return;
  }
  char* const first[] = {command, "wrap", name, "--", path};
  char** words = (char**)malloc(sizeof first + count * sizeof *words);
  if (words == NULL) return;
  size_t used = 0;
  for (; used < sizeof first / sizeof *first; ++used) words[used] = first[used];
  for (size_t index = 1; index <= count; ++index) words[used++] = program.words[index];
  execve(command, words, environment);
  free((void*)words);
}

__attribute__((constructor)) static void enter(int count, char** words, char** environment) {
  // With no base, the loader was run as a program, as by `ldd`, and has consumed its own options.
  if (count == 0 || getauxval(AT_BASE) == 0) return;
  const struct Program program = own_program(words);
  leave_environment(environment);
  if (can_moorage_run(environment)) {
    warn_of_another_user();
    become_wrap(program, environment);
  }
  fputs(
      "moorage: this container runs without moorage, which cannot start in it; the image needs "
      "glibc 2.28 and libgcc, and the CDI file must come from the tarball or a wheel\n",
      stderr);
  execve(program.file, program.words, environment);
}

/// Zero tells the loader that there is nothing to audit.
__attribute__((visibility("default"))) unsigned la_version(unsigned version) {
  (void)version;
  return 0;
}
