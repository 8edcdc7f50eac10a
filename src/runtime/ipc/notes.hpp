#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/socket.hpp"

// What exporters and importers say to a *holder*: the small process that keeps the descriptors of
// one exporter's pages, gives them to importers, and knows who has them open. Each note but `close`
// gets one reply, and nobody sends another note before that. So few descriptors are ever in flight,
// where they count against the limit on open files.
namespace moorage::peers {

struct Note {
  static constexpr std::size_t kMostPages = 32;
  static constexpr std::size_t kMostTokens = 64;
  /// Every page is a multiple of this many bytes.
  static constexpr std::uint64_t kPageUnit = 2 << 20;

  enum class Kind : std::uint32_t {
    // From the exporter.
    pages,   ///< The next pages of run `number`, with their descriptors. Also a reply to `fetch`.
    offer,   ///< The token opens run `number`.
    review,  ///< The tokens are withdrawn. The reply has withdrawn tokens that nobody has open.
    // From an importer.
    open,
    fetch,  ///< Batch `number` of the pages that the open token is for.
    close,
    // Replies.
    done,
    unknown,
    out_of_descriptors,
  };

  Kind kind = Kind::done;
  std::uint64_t number = 0;
  std::vector<Secret> tokens;
  std::vector<std::uint64_t> page_bytes;
};

[[nodiscard]] std::string encode(const Note& note);
/// Nothing unless it is well formed, and has as many tokens and pages as its kind must.
[[nodiscard]] std::optional<Note> decode_note(std::string_view bytes);

/// A note as it arrived, with a descriptor for each of its pages.
struct Delivery {
  Note note;
  std::vector<Descriptor> pages;
};

/// False, with `errno` set, if it failed.
bool send_note(int socket, const Note& note, std::span<const Descriptor> pages = {});
/// Nothing if the peer hung up or sent nonsense. Throws as `receive_message` does.
[[nodiscard]] std::optional<Delivery> receive_note(int socket);

/// The holder's end of the socket to its exporter.
inline constexpr int kExporterDescriptor = 3;

}  // namespace moorage::peers
