#include "guard/graphs.hpp"

#include <mutex>
#include <set>

namespace moorage::guard {
namespace {

constinit std::mutex edited_mutex;
/// Made at the first edit and never destroyed, since graphs are destroyed during exit too.
constinit std::atomic<std::set<CUgraphExec>*> edited_graphs{};

}  // namespace

void set_edited(CUgraphExec executable, bool is_edited) noexcept {
  if (is_broken_by_fork() || (!is_edited && edited_graphs == nullptr)) return;
  const std::scoped_lock lock{edited_mutex};
  try {
    if (edited_graphs == nullptr) edited_graphs = new std::set<CUgraphExec>;
    if (is_edited) {
      edited_graphs.load()->insert(executable);
    } else {
      edited_graphs.load()->erase(executable);
    }
  } catch (const std::bad_alloc&) {
    note_unseen_work();
  }
}

bool was_edited(CUgraphExec executable) noexcept {
  if (is_broken_by_fork() || edited_graphs == nullptr) return false;
  const std::scoped_lock lock{edited_mutex};
  return edited_graphs.load()->contains(executable);
}

}  // namespace moorage::guard
