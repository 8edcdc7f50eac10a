#pragma once

#include <list>
#include <random>

#include "memory/paging/job.hpp"

namespace moorage::testing {

/// One thread's correct program of random steps, with streams and arrays of its own.
class PagedProgram {
 public:
  /// With `disguises`, tables also hold addresses that nobody could recognise.
  PagedProgram(Job& job, std::uint64_t seed, std::uint64_t live_bytes, bool disguises)
      : job_{job}, random_{seed}, most_bytes_{live_bytes}, disguises_{disguises} {
    Job::enter();
    streams_ = {Job::new_stream(), Job::new_stream(), CU_STREAM_PER_THREAD};
    PERSIST(cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING));
  }

  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;

  void run(int steps) {
    while (steps-- > 0 && !::testing::Test::HasFailure()) {
      if (blocks_.empty() || (live_bytes_ < most_bytes_ && one_in(2))) {
        allocate();
      } else {
        step(any_block());
      }
    }
    for (Block& block : blocks_) check(block);
    for (CUstream stream : streams_) PERSIST(cuStreamSynchronize(stream));
  }

 private:
  struct Block {
    Array array;
    CUstream stream = nullptr;  ///< Has all the work on it behind it.
    std::optional<Array> table;
    std::uint64_t mask = 0;
    std::optional<CUdeviceptr> shared;
    CUgraphExec graph = nullptr;
    Stir in_graph{};
  };

  std::uint64_t below(std::uint64_t end) { return random_() % end; }
  bool one_in(std::uint64_t chances) { return below(chances) == 0; }
  CUstream any_stream() { return streams_[below(streams_.size())]; }
  Route any_route() { return static_cast<Route>(below(4)); }
  Block& any_block() {
    return *std::next(blocks_.begin(), static_cast<long>(below(blocks_.size())));
  }

  Array::Part any_part(const Array& array) {
    if (one_in(2)) return {};
    const std::uint64_t first = below(array.cells.count);
    return {first, first + 1 + below(array.cells.count - first)};
  }

  void step(Block& block) {
    const std::uint64_t choice = below(100);
    if (one_in(4)) hand_over(block, any_stream());
    Array& array = block.array;
    if (choice < 25)
      return array.apply(Stir{array.cells_of(any_part(array)), below(999)}, block.stream,
                         any_route());
    if (choice < 40) return array.expect(any_part(array), block.stream);
    if (choice < 50) return use_table(block);
    if (choice < 57) return use_graph(block);
    if (choice < 64) return copy(any_block(), block);
    if (choice < 76) return use_one_cell(block);
    if (choice < 88) return free(block);
    if (choice < 93) return repeat();
    if (choice < 95) return export_block(block);
    if (choice < 98) return PERSIST(cuStreamSynchronize(block.stream));
    (void)moorage_pool_trim(job_.pool, 0);  // It may meet an injected fault.
  }

  /// Small blocks are all cells, and share their pages with others.
  void allocate() {
    CUstream stream = any_stream();
    const bool is_small = one_in(4);
    const std::uint64_t bytes =
        is_small ? 8 + below(4_KiB) : 512_KiB + below(one_in(8) ? 24_MiB : 9_MiB);
    if (auto array = job_.try_array(bytes, stream, is_small ? 8 : Job::kStride)) {
      live_bytes_ += array->cells.bytes();
      blocks_.push_back({*std::move(array), stream});
    } else if (!blocks_.empty()) {
      step(any_block());
    }
  }

  void check(const Block& block) {
    block.array.expect({}, block.stream);
    if (!block.shared) return;
    EXPECT_EQ(read_cell(*block.shared, block.stream), block.array.model[0])
        << "a shared page moved";
  }

  /// With work still queued.
  void free(Block& block) {
    check(block);
    if (block.graph != nullptr) PERSIST(cuGraphExecDestroy(block.graph));
    if (block.table)
      (void)moorage_free(reinterpret_cast<void*>(block.table->cells.address), block.stream);
    (void)moorage_free(reinterpret_cast<void*>(block.array.cells.address), block.stream);
    live_bytes_ -= block.array.cells.bytes();
    exports_ -= block.shared ? 1 : 0;
    blocks_.remove_if([&](const Block& one) { return &one == &block; });
  }

  void hand_over(Block& block, CUstream stream) {
    if (block.stream == stream) return;
    PERSIST(cuEventRecord(event_, block.stream));
    PERSIST(cuStreamWaitEvent(stream, event_, 0));
    block.stream = stream;
  }

  void use_table(Block& block) {
    if (!block.table) {
      if (!one_in(3)) return;
      block.table = job_.try_array(8, block.stream, 8);
      if (!block.table) return;
      block.mask = disguises_ && one_in(2) ? 0x5a5a5a5a5a5a5a5a : 0;
      const Store entry{block.table->cells.address, block.array.cells.address ^ block.mask};
      if (disguises_ && one_in(2)) {
        launch(entry, block.stream);
      } else {
        write_cell(entry.address, entry.value, block.stream);
      }
    }
    block.array.stir_through(block.table->cells.address, block.mask, block.stream);
  }

  void use_graph(Block& block) {
    if (block.graph == nullptr) {
      if (!one_in(3)) return;
      CUgraph graph = nullptr;
      block.in_graph = {block.array.cells_of(any_part(block.array)), 7};
      PERSIST(cuStreamBeginCapture(block.stream, capture_mode));
      launch(block.in_graph, block.stream, any_route());
      PERSIST(cuStreamEndCapture(block.stream, &graph));
      PERSIST(cuGraphInstantiateWithFlags(&block.graph, graph, 0));
      PERSIST(cuGraphDestroy(graph));
    }
    PERSIST(cuGraphLaunch(block.graph, block.stream));
    block.array.note(block.in_graph);
  }

  void copy(Block& from, Block& to) {
    if (&from == &to || from.array.cells.stride != to.array.cells.stride) return;
    hand_over(from, to.stream);
    const std::uint64_t count = 1 + below(std::min(from.array.cells.count, to.array.cells.count));
    const std::uint64_t source = below(from.array.cells.count - count + 1);
    const std::uint64_t target = below(to.array.cells.count - count + 1);
    const Cells cells = to.array.cells_of({target, target + count});
    PERSIST(cuMemcpyAsync(cells.address, from.array.cells.at(source), cells.bytes(), to.stream));
    std::copy_n(&from.array.model[source], count, &to.array.model[target]);
  }

  void use_one_cell(Block& block) {
    const std::uint64_t index = below(block.array.cells.count);
    const CUdeviceptr address = block.array.cells.at(index);
    std::uint64_t& value = block.array.model[index];
    if (one_in(3)) {
      EXPECT_EQ(read_cell(address, block.stream), value);
    } else if (one_in(2)) {
      write_cell(address, value = random_(), block.stream);
    } else {
      PERSIST(cuMemsetD8Async(address, 0x11, 8, block.stream));
      value = 0x1111111111111111;
    }
  }

  /// Work that can be predicted, so that pages move ahead of need. Some blocks are only read, so
  /// that their pages count as unchanged when the random steps come back to them.
  void repeat() {
    const std::uint64_t read_only = random_();
    for (std::uint64_t rounds = 2 + below(4); rounds > 0; --rounds) {
      std::uint64_t index = 0;
      for (Block& block : blocks_) {
        if ((read_only >> (index++ % 64) & 1) != 0) {
          block.array.expect({}, block.stream);
        } else {
          block.array.stir(block.stream);
        }
      }
    }
  }

  void export_block(Block& block) {
    if (block.shared || exports_ > 0 || block.array.cells.bytes() > 6_MiB) return;
    block.shared = share(block.array);
    exports_ += block.shared ? 1 : 0;
  }

  Job& job_;
  std::mt19937_64 random_;
  std::uint64_t most_bytes_;
  bool disguises_;
  std::vector<CUstream> streams_;
  CUevent event_ = nullptr;
  std::list<Block> blocks_;
  std::uint64_t live_bytes_ = 0;
  int exports_ = 0;
};

}  // namespace moorage::testing
