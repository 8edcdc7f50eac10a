#include "runtime/ipc/unforked.hpp"

#include <pthread.h>

#include <mutex>
#include <set>

namespace moorage::peers {
namespace {

constinit std::mutex unforked_mutex;  // Nothing is locked under it.
constinit std::set<Descriptor*>* all_unforked = nullptr;

[[gnu::constructor]] void close_unforked_in_children() {
  pthread_atfork([] { unforked_mutex.lock(); }, [] { unforked_mutex.unlock(); },
                 [] {
                   if (all_unforked != nullptr) {
                     for (Descriptor* descriptor : *all_unforked) descriptor->reset();
                   }
                   unforked_mutex.unlock();
                 });
}

}  // namespace

Unforked::Unforked(Descriptor descriptor) : descriptor_{std::move(descriptor)} {
  const std::lock_guard lock{unforked_mutex};
  if (all_unforked == nullptr) all_unforked = new std::set<Descriptor*>;
  all_unforked->insert(&descriptor_);
}

Unforked::~Unforked() {
  const std::lock_guard lock{unforked_mutex};
  all_unforked->erase(&descriptor_);
  descriptor_.reset();
}

void Unforked::disown() {
  const std::lock_guard lock{unforked_mutex};
  descriptor_.release();
}

}  // namespace moorage::peers
