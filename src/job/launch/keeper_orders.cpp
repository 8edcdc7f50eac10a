#include "job/launch/keeper_orders.hpp"

#include "base/text.hpp"

// The encoding is a run of fields, each ended by a NUL, which no argument or variable can hold.

namespace moorage {

std::string KeeperOrders::encode() const {
  std::string bytes;
  const auto text = [&](std::string_view field) { bytes.append(field).push_back('\0'); };
  const auto number = [&](auto value) { text(std::to_string(value)); };

  for (const int value :
       {int{share_terminal}, int{share_input}, open_files, launcher, requests, exits})
    number(value);
  number(passed_up.size());
  for (const int signal : passed_up) number(signal);
  number(workers.size());
  for (const KeptWorker& worker : workers) {
    number(worker.out);
    number(worker.err);
    number(worker.command.size());
    for (const std::string& word : worker.command) text(word);
    text(worker.placement.cpus.str());
    text(worker.placement.memory_nodes.str());
    number(worker.placement.environment.size());
    for (const auto& [name, value] : worker.placement.environment) {
      text(name);
      text(value);
    }
  }
  return bytes;
}

KeeperOrders KeeperOrders::decode(std::string_view bytes) {
  const std::vector<std::string_view> fields = split(bytes, '\0');
  std::size_t next = 0;
  const auto text = [&] { return std::string{fields.at(next++)}; };
  const auto number = [&] { return std::stoi(text()); };

  KeeperOrders orders{.share_terminal = number() != 0,
                      .share_input = number() != 0,
                      .open_files = number(),
                      .launcher = number(),
                      .requests = number(),
                      .exits = number()};
  for (int signals = number(); signals > 0; --signals) orders.passed_up.push_back(number());
  for (int workers = number(); workers > 0; --workers) {
    KeptWorker worker{.out = number(), .err = number()};
    for (int words = number(); words > 0; --words) worker.command.push_back(text());
    worker.placement.cpus = IdSet::parse(text());
    worker.placement.memory_nodes = IdSet::parse(text());
    for (int variables = number(); variables > 0; --variables) {
      std::string name = text();
      worker.placement.environment.emplace(std::move(name), text());
    }
    orders.workers.push_back(std::move(worker));
  }
  return orders;
}

}  // namespace moorage
