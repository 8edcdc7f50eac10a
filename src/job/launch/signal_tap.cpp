#include "job/launch/signal_tap.hpp"

#include <atomic>
#include <tuple>

namespace moorage {
namespace {

std::atomic<int> tap_writer = -1;

void on_signal(int number, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  const std::array<char, 2> message{static_cast<char>(number), info->si_code == SI_KERNEL};
  std::ignore = write(tap_writer, message.data(), message.size());
  errno = saved;
}

}  // namespace

SignalTap::SignalTap(const std::vector<int>& signals) {
  fcntl(pipe_.writer.get(), F_SETFL, O_NONBLOCK);
  tap_writer = pipe_.writer.get();
  const auto replace = [&](int signal, const struct sigaction& action) {
    struct sigaction old{};
    sigaction(signal, nullptr, &old);
    if (old.sa_handler == SIG_IGN) return;
    previous_.emplace_back(signal, old);
    sigaction(signal, &action, nullptr);
  };
  // Without SA_RESTART, so that a signal also ends a write to a stopped terminal.
  struct sigaction tap{};
  tap.sa_sigaction = on_signal;
  tap.sa_flags = SA_SIGINFO;
  for (const int signal : signals) replace(signal, tap);
  struct sigaction ignore{};
  ignore.sa_handler = SIG_IGN;
  for (const int signal : {SIGPIPE, SIGXFSZ}) replace(signal, ignore);
}

SignalTap::~SignalTap() {
  for (const auto& [signal, action] : previous_) sigaction(signal, &action, nullptr);
  tap_writer = -1;
}

std::optional<CaughtSignal> SignalTap::next() const {
  std::array<char, 2> message{};
  if (read(descriptor(), message.data(), message.size()) != 2) return std::nullopt;
  return CaughtSignal{message[0], message[1] != 0};
}

}  // namespace moorage
