#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>

#include "driver/gpu/copy_stream.hpp"
#include "memory/paging/policy.hpp"
#include "memory/pool/pool.hpp"

namespace moorage::paging {

/// Why less was moved than was asked for.
enum class Obstacle : std::uint8_t {
  none,
  no_guard,      ///< Or the guard or the driver cannot show all the program's work.
  capture,       ///< A stream is being captured.
  endless_work,  ///< Queued work did not end in time.
  pinned,        ///< Another process or a network card can reach the pages.
  engine,        ///< A video, ray-tracing or graphics engine may be using any of them.
  full_host,
  full_device,
  driver,  ///< It failed a call. Nothing was lost.
};

struct Outcome {
  std::uint64_t bytes = 0;  ///< Of the pages that have changed sides, or gone back to the driver.
  Obstacle obstacle = Obstacle::none;
};

/// Moves pages between the GPU and the host under their addresses, in both directions at once.
///
/// A page's address is unmapped from before its copy until after it, so no access can be lost: one
/// that nobody foresaw is a fault. The old page is kept until the new one is mapped, so a move that
/// fails is undone. One thread at a time may use a mover.
class Mover {
 public:
  explicit Mover(pool::Pool& pool);

  struct Orders {
    /// Memory that was freed up to this epoch has no work left on it, and need not be copied.
    gpu::Epoch finished = 0;
    /// No work has run since the last move. Only that proves a page to be as its old host page has
    /// it: a kernel may write whatever it can reach.
    bool is_all_unchanged = false;
    /// Device pages go back to the driver as they are emptied.
    bool gives_back = false;
    /// Hears of each page whose address is usable again.
    std::function<void(PageId)> landed;

    /// Split pages move only then.
    [[nodiscard]] bool is_standstill() const { return finished == UINT64_MAX; }
  };
  /// No queued work may use the pages. Those that have gone, moved or been pinned are left out.
  /// Throws `CudaError` only if the context is broken.
  Outcome move(pool::Pool::Pages& pages, const Moves& moves, const Orders& orders);

  /// As `pool::Splitter`, in a standstill. A page of a full GPU may end up on the host.
  bool split(pool::Pool::Pages& pages, PageId page, const std::vector<Extent>& kept);

  /// Times a copy from a device page to a spare one, in bytes a second. Zero if it cannot.
  [[nodiscard]] double measure_link(pool::Pool::Pages& pages);
  /// Throws `CudaError` if the context is broken. Needs a Device::Scope.
  void check_context() { streams_[gpu::Tier::host]->check(); }

 private:
  class Batch;

  struct Flight {
    PageId address = 0;
    pool::Page from;
    pool::Page to;
    std::unique_ptr<gpu::Event> copied;  ///< Null for a clean page or a dead one.
    bool is_clean = false;               ///< `to` has its data already.
  };

  /// Puts new parts with the data of `runs` in a page's place. If it fails, nothing has changed.
  [[nodiscard]] bool rebuild(pool::Pool::Pages& pages, PageId page, const std::vector<Extent>& runs,
                             gpu::Tier to);
  [[nodiscard]] bool copy_to_parts(pool::Pool::Pages& pages, PageId page,
                                   const std::vector<Extent>& runs,
                                   std::vector<pool::Backing> parts, gpu::CopyStream& stream);

  pool::Pool& pool_;
  pool::PerTier<std::unique_ptr<gpu::CopyStream>> streams_;  ///< By where they copy to.
  /// Moves that were undone while their copies were still queued. Their targets are not spare yet.
  std::list<Flight> abandoned_;
};

}  // namespace moorage::paging
