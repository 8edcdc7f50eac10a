#include "front/replay/xz.hpp"

#include <lzma.h>

#include <array>

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace moorage {
namespace {

/// Enough for every preset of xz; a hostile header can ask for gigabytes.
constexpr std::uint64_t kDecoderMemory = 256_MiB;

class Decompressor {
 public:
  explicit Decompressor(ByteSource source) : source_{std::move(source)} {
    if (lzma_stream_decoder(&stream_, kDecoderMemory, LZMA_CONCATENATED) != LZMA_OK) {
      throw Error{"cannot start the xz decoder"};
    }
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { lzma_end(&stream_); }

  std::size_t read(char* buffer, std::size_t capacity) {
    stream_.next_out = reinterpret_cast<std::uint8_t*>(buffer);
    stream_.avail_out = capacity;
    while (!ended_ && stream_.avail_out == capacity) {
      if (stream_.avail_in == 0) {
        stream_.next_in = reinterpret_cast<const std::uint8_t*>(input_.data());
        stream_.avail_in = source_(input_.data(), input_.size());
      }
      const lzma_ret result = lzma_code(&stream_, stream_.avail_in == 0 ? LZMA_FINISH : LZMA_RUN);
      ended_ = result == LZMA_STREAM_END;
      if (result != LZMA_OK && !ended_) {
        throw RequestError{"its xz compression is damaged or cut short; copy the file again"};
      }
    }
    return capacity - stream_.avail_out;
  }

 private:
  ByteSource source_;
  lzma_stream stream_{};
  std::array<char, 64_KiB> input_{};
  bool ended_ = false;
};

}  // namespace

ByteSource decompressed(ByteSource source) {
  auto xz = std::make_shared<Decompressor>(std::move(source));
  return [xz](char* buffer, std::size_t capacity) { return xz->read(buffer, capacity); };
}

}  // namespace moorage
