#pragma once

#include <map>

#include "pool/chunk_source.hpp"
#include "pool/page_store.hpp"

namespace moorage::pool {

/// Pages in chunks that cannot be moved or split. Under pressure, wholly idle chunks are returned
/// to make room for a new one.
class ChunkStore final : public PageStore {
 public:
  ChunkStore(std::unique_ptr<ChunkSource> source, StoreCounters& counters);
  ChunkStore(const ChunkStore&) = delete;
  ChunkStore& operator=(const ChunkStore&) = delete;
  ~ChunkStore() override;

  std::optional<std::vector<Extent>> take(const std::vector<Extent>& edges, std::uint64_t size,
                                          Reach reach) override;
  void give_back(Extent pages) override { idle_.insert(pages); }
  void release(std::uint64_t keep_bytes, std::uint64_t least_bytes) override;

  [[nodiscard]] std::uint64_t room() const override { return source_->device_room(); }
  [[nodiscard]] std::uint64_t available(std::uint64_t freed) const override;
  [[nodiscard]] bool spills() const override { return !source_->is_plain(); }
  [[nodiscard]] bool is_seam(std::uint64_t address) const override {
    return chunks_.contains(address);
  }
  [[nodiscard]] std::vector<Extent> idle() const override { return idle_.all(); }

  void allow_peer(int ordinal) override { source_->allow_peer(ordinal); }
  [[nodiscard]] BlockPages pages_of(Extent block) const override;

 private:
  using Chunk = ChunkSource::Chunk;

  std::optional<std::vector<Extent>> take_idle(const std::vector<Extent>& edges, std::uint64_t size,
                                               Reach reach);
  [[nodiscard]] bool add_chunk(std::uint64_t size, Reach reach);
  void remove(const Chunk& chunk);

  std::unique_ptr<ChunkSource> source_;
  StoreCounters& counters_;
  std::map<std::uint64_t, Chunk> chunks_;  ///< By their first usable address.
  ExtentSet idle_;
};

}  // namespace moorage::pool
