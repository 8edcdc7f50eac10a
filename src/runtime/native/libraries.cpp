#include "runtime/native/libraries.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "base/mutex.hpp"
#include "base/site.hpp"
#include "base/text.hpp"

namespace moorage::native {
namespace {

/// The rest of a pool's 31 names are left to the C API's clients.
constexpr std::size_t kMostNames = 20;
constexpr auto kOtherLibraries = "other-native-code";

/// The framework that a library allocates for, or empty.
std::string_view framework_of(std::string_view library) {
  if (is_xla(library)) return "jax";
  if (library.starts_with("libtensorflow") || library.starts_with("_pywrap_tensorflow")) {
    return "tensorflow";
  }
  // RMM 25.12 has its resources in its Python module.
  if (library.starts_with("librmm") || library.starts_with("_memory_resource.")) return "rmm";
  return library.starts_with("libc10_cuda") ? "torch" : "";
}

bool is_listed(std::string_view name) {
  const char* share = std::getenv("MOORAGE_SHARE");
  return share != nullptr && std::ranges::count(split(share, ','), name) > 0;
}

std::string plain_name(std::string_view library) {
  std::string name{library.substr(0, pool::Clients::kLongestName)};
  std::ranges::replace_if(name, [](char c) { return c <= ' ' || c > '~'; }, '_');
  return name.empty() ? kOtherLibraries : name;
}

/// Never destroyed.
struct Names {
  Mutex<Rank::table> mutex;
  std::map<const pool::Pool*, std::set<std::string, std::less<>>> by_pool;
  /// A bit for the account of each of those, and of each that stands for a library with a cache.
  std::map<const pool::Pool*, std::uint32_t> served;
  std::map<const pool::Pool*, std::uint32_t> caching;
};
Names& names() {
  static auto* const instance = new Names;
  return *instance;
}

bool has_client(pool::Pool& pool, std::string_view name) {
  return std::ranges::any_of(pool.client_stats(),
                             [&](const auto& one) { return one.name == name; });
}

}  // namespace

bool serves_all() { return is_listed("native"); }

bool is_xla(std::string_view library) { return library.starts_with("xla_cuda_plugin"); }

bool is_served(std::string_view library, bool is_in_order) {
  // They register what they allocate with network cards and with each other.
  if (is_communication_library(library)) return false;
  if (serves_all()) return true;
  const std::string_view framework = framework_of(library);
  // PyTorch's own allocator is in use beside the bridge too, for memory that must stay put.
  if (framework == "torch") return std::getenv("MOORAGE_SERVE_TORCH") != nullptr;
  // RMM's adapter stands in for its other resources, but not for its stream-ordered one.
  if (framework == "rmm" && !is_in_order) return std::getenv("MOORAGE_SERVE_RMM") != nullptr;
  return !framework.empty() && is_listed(framework);
}

const pool::Client& client_for(pool::Pool& pool, std::string_view library) {
  const std::lock_guard lock{names().mutex};
  auto& ours = names().by_pool[&pool];
  // An adapter takes all the blocks of its client for its own.
  const auto is_free = [&](std::string_view name) {
    return ours.contains(name) || !has_client(pool, name);
  };
  std::string name{framework_of(library)};
  if (name.empty() || !is_free(name)) name = plain_name(library);
  if (!is_free(name) || (!ours.contains(name) && ours.size() >= kMostNames)) name = kOtherLibraries;
  const pool::Client& client = pool.client(name);
  ours.insert(name);
  names().served[&pool] |= client.bit();
  // Their adapters have them allocate each buffer, where they would have cut it from a segment.
  const std::string_view framework = framework_of(library);
  if (framework == "jax" || framework == "tensorflow") names().caching[&pool] |= client.bit();
  return client;
}

bool has_only_native_clients(pool::Pool& pool) {
  const std::lock_guard lock{names().mutex};
  return names().by_pool[&pool].size() == pool.client_stats().size();
}

bool are_direct(pool::Pool& pool, std::uint32_t clients) {
  const std::lock_guard lock{names().mutex};
  const auto served = names().served.find(&pool);
  return served != names().served.end() &&
         (clients & ~(served->second & ~names().caching[&pool])) == 0;
}

}  // namespace moorage::native
