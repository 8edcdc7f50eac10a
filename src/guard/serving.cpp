#include "guard/serving.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/text.hpp"
#include "guard/loader_lock.hpp"

namespace moorage::guard {
namespace {

constinit std::atomic<bool> is_server_prepared{false};
constinit std::atomic<bool> is_server_late{false};
/// One that was loaded, but could not be prepared.
constinit std::atomic<const MemoryServer*> waiting_server{};

bool open_server_library() {
  const std::string_view own = file_of(reinterpret_cast<const void*>(&load_server));
  const std::string path = std::string{own.substr(0, own.rfind('/') + 1)} + "libmoorage.so";
  return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr;
}

}  // namespace

void serve_with(const MemoryServer* server) noexcept {
  const MemoryServer* none = nullptr;
  if (!is_broken_by_fork()) memory_server.compare_exchange_strong(none, server);
}

void load_server() noexcept {
  // Threads that race here all wait in dlopen, so none goes on to allocate before the server is up.
  static constinit std::atomic<bool> has_tried{false};
  if (has_tried || memory_server.load() != nullptr) return;
  quietly([] {
    const char* share = std::getenv("MOORAGE_SHARE");
    if (share == nullptr || std::ranges::count(split(share, ','), "native") == 0) return;
    if (!may_ask_loader() || open_server_library() || has_tried.exchange(true)) return;
    const bool is_required = std::getenv("MOORAGE_REQUIRE_POOL") != nullptr;
    std::fprintf(stderr, "moorage: native code %s, because the pool cannot be loaded: %s\n",
                 is_required ? "cannot join the pool (--require-pool)" : "keeps its own memory",
                 dlerror());
    if (is_required) std::_Exit(1);
  });
}

void prepare_server() noexcept {
  // The pool's own call shows that it has all that it needs.
  const bool is_possible = is_server_prepared || is_pools_call() || may_ask_loader();
  is_server_late = !is_possible;
  if (is_possible) {
    is_server_prepared = true;
  } else if (const MemoryServer* server =
                 is_server_prepared ? nullptr : memory_server.exchange({})) {
    waiting_server = server;
  }
  if (!is_server_prepared) return;
  if (const MemoryServer* server = waiting_server.exchange(nullptr)) serve_with(server);
  load_server();
  ask<&MemoryServer::context_opened>(server_to_ask());
}

void prepare_server_if_late() noexcept {
  if (is_server_late) prepare_server();
}

void load_server_to_import() noexcept {
  if (memory_server.load() != nullptr) return;
  quietly([] {
    if (open_server_library()) return;
    std::fprintf(stderr, "moorage: cannot open another process's memory: %s\n", dlerror());
  });
}

}  // namespace moorage::guard
