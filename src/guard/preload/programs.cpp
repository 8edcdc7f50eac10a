// The functions that start programs, so that a watcher learns of those that the guard does not
// follow into. Arguments pass through untouched. All but `system` and `popen` may be called between
// vfork and exec, so they neither allocate nor lock.

#include <alloca.h>
#include <spawn.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "guard/preload/alias.hpp"
#include "guard/preload/next.hpp"
#include "records/directory.hpp"
#include "records/programs.hpp"

using moorage::guard::Next;
using moorage::guard::restore_alias;
using moorage::status::ProgramEvent;
using moorage::status::ProgramLog;

namespace {

using Strings = char* const*;
using Spawn = int(pid_t*, const char*, const posix_spawn_file_actions_t*, const posix_spawnattr_t*,
                  Strings, Strings);

constinit Next<int(const char*, Strings)> next_execv{"execv"};
constinit Next<int(const char*, Strings)> next_execvp{"execvp"};
constinit Next<int(const char*, Strings, Strings)> next_execve{"execve"};
constinit Next<int(const char*, Strings, Strings)> next_execvpe{"execvpe"};
constinit Next<int(int, Strings, Strings)> next_fexecve{"fexecve"};
constinit Next<Spawn> next_spawn{"posix_spawn"};
constinit Next<Spawn> next_spawnp{"posix_spawnp"};
constinit Next<int(const char*)> next_system{"system"};
constinit Next<FILE*(const char*, const char*)> next_popen{"popen"};

constinit std::array<ProgramLog, 2> logs{};

void note(ProgramEvent event, pid_t pid, const char* program) {
  for (const ProgramLog& log : logs) log.note(event, pid, program);
}

[[gnu::constructor]] void arrive() {
  // Looked up now, because the loader cannot be asked after a vfork.
  next_execv.get();
  next_execvp.get();
  next_execve.get();
  next_execvpe.get();
  next_fexecve.get();
  moorage::guard::remember_alias();
  const char* rank = std::getenv("RANK");
  logs = {ProgramLog{std::getenv(moorage::status::kRunFolderVariable), rank},
          ProgramLog{std::getenv(moorage::status::kDoctorFolderVariable), rank}};
  note(ProgramEvent::arrival, getpid(), "");
}

template <typename Function, typename... Arguments>
int noting_exec(const char* program, Function* exec, Arguments... arguments) {
  restore_alias();
  // Python tries each folder of PATH in turn; the misses are not worth a line.
  const bool noted = (logs[0] || logs[1]) && (*program != '/' || access(program, F_OK) == 0);
  if (noted) note(ProgramEvent::exec, getpid(), program);
  const int result = exec(arguments...);
  if (noted) note(ProgramEvent::exec_failed, getpid(), program);
  return result;
}

template <typename... Rest>
int noting_spawn(Spawn* spawn, pid_t* pid, const char* program, Rest... rest) {
  restore_alias();
  pid_t child = 0;
  const int result = spawn(&child, program, rest...);
  if (result != 0) return result;
  note(ProgramEvent::spawn, child, program);
  if (pid != nullptr) *pid = child;
  return result;
}

/// The C library starts the shell itself and does not say as which process.
void note_shell(const char* command) {
  restore_alias();
  const char* preloads = std::getenv("LD_PRELOAD");
  const bool follows = preloads != nullptr && std::strstr(preloads, "libmoorage_guard") != nullptr;
  if (command != nullptr && !follows) note(ProgramEvent::spawn, 0, command);
}

/// Calls `exec` with the arguments up to the null as a vector. `rest` is left just after the null.
template <typename Exec>
int with_vector(const char* first, va_list* rest, Exec exec) {
  std::size_t count = 1;
  va_list counted;
  va_copy(counted, *rest);
  for (const char* next = first; next != nullptr; next = va_arg(counted, const char*)) ++count;
  va_end(counted);
  auto** vector = static_cast<char**>(alloca(count * sizeof(char*)));
  vector[0] = const_cast<char*>(first);
  for (std::size_t index = 1; index < count; ++index) vector[index] = va_arg(*rest, char*);
  return exec(vector);
}

}  // namespace

MOORAGE_INTERPOSE int execv(const char* path, Strings arguments) noexcept {
  return noting_exec(path, next_execv.get(), path, arguments);
}

MOORAGE_INTERPOSE int execvp(const char* file, Strings arguments) noexcept {
  return noting_exec(file, next_execvp.get(), file, arguments);
}

MOORAGE_INTERPOSE int execve(const char* path, Strings arguments, Strings environment) noexcept {
  return noting_exec(path, next_execve.get(), path, arguments, environment);
}

MOORAGE_INTERPOSE int execvpe(const char* file, Strings arguments, Strings environment) noexcept {
  return noting_exec(file, next_execvpe.get(), file, arguments, environment);
}

MOORAGE_INTERPOSE int fexecve(int fd, Strings arguments, Strings environment) noexcept {
  const char* name = arguments[0] != nullptr ? arguments[0] : "";
  return noting_exec(name, next_fexecve.get(), fd, arguments, environment);
}

MOORAGE_INTERPOSE int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_vector(first, &rest, [&](Strings all) { return execv(path, all); });
  va_end(rest);
  return result;
}

MOORAGE_INTERPOSE int execlp(const char* file, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_vector(first, &rest, [&](Strings all) { return execvp(file, all); });
  va_end(rest);
  return result;
}

MOORAGE_INTERPOSE int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_vector(
      first, &rest, [&](Strings all) { return execve(path, all, va_arg(rest, Strings)); });
  va_end(rest);
  return result;
}

MOORAGE_INTERPOSE int posix_spawn(pid_t* pid, const char* path,
                                  const posix_spawn_file_actions_t* actions,
                                  const posix_spawnattr_t* attributes, Strings arguments,
                                  Strings environment) {
  return noting_spawn(next_spawn.get(), pid, path, actions, attributes, arguments, environment);
}

MOORAGE_INTERPOSE int posix_spawnp(pid_t* pid, const char* file,
                                   const posix_spawn_file_actions_t* actions,
                                   const posix_spawnattr_t* attributes, Strings arguments,
                                   Strings environment) {
  return noting_spawn(next_spawnp.get(), pid, file, actions, attributes, arguments, environment);
}

MOORAGE_INTERPOSE int system(const char* command) {
  note_shell(command);
  return next_system.get()(command);
}

MOORAGE_INTERPOSE FILE* popen(const char* command, const char* mode) {
  note_shell(command);
  return next_popen.get()(command, mode);
}
