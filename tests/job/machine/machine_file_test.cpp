#include "job/machine/machine_file.hpp"

#include <gmock/gmock.h>

#include "base/text.hpp"
#include "scratch_folder.hpp"

namespace moorage {

TEST(MachineFile, EveryBuiltInSurvivesBeingWrittenAndRead) {
  ASSERT_EQ(built_in_machines().size(), 10);
  for (const std::string& name : built_in_machines()) {
    const Inventory machine = load_machine(name);
    EXPECT_EQ(machine.name, name);
    EXPECT_EQ(machine_from_json(to_json(machine)), machine) << name;
  }
}

TEST(MachineFile, CoresComeFromTheSiblingOffsetOrAList) {
  EXPECT_EQ(load_machine("dgx-1").cores.at(21).str(), "21,61");
  EXPECT_EQ(load_machine("wsl2").cores.at(1).str(), "2-3");
  const Inventory hybrid =
      machine_from_json(R"({"cpus": "0-3", "core_cpus": ["0-1", "2", "3"], "gpus": []})");
  EXPECT_EQ(hybrid.cores.size(), 3);
  EXPECT_EQ(machine_from_json(to_json(hybrid)), hybrid);
}

TEST(MachineFile, ReadsTheSameHoweverItWasSaved) {
  const Inventory machine = load_machine("dgx-a100-mig-mixed");
  const std::string clean = to_json(machine);
  std::string crlf;
  std::string upper;
  std::string utf16 = "\xff\xfe";
  for (const char letter : clean) {
    crlf += letter == '\n' ? "\r\n" : std::string{letter};
    utf16 += {letter, '\0'};
  }
  for (const std::string_view line : split(clean, '\n')) {
    const std::size_t key_end = line.find("\":");
    for (std::size_t at = 0; at < line.size(); ++at) {
      upper += key_end != std::string::npos && at < key_end
                   ? static_cast<char>(std::toupper(line[at]))
                   : line[at];
    }
  }
  ScratchFolder folder;
  for (const std::string& text : {"\xef\xbb\xbf" + crlf, "\n\n// ours\n" + clean, upper, utf16}) {
    EXPECT_EQ(load_machine(folder.write("machine.json", text)), machine);
  }
}

TEST(MachineFile, AFaultIsNamedWithItsPlace) {
  const auto with_gpus = [](const std::string& gpus) {
    return R"({"cpus": "0-3", "gpus": [)" + gpus + "]}";
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "line 1"},
      {"[1]", "the document is '[1]'"},
      {R"({"gpus": []})", "cpus is missing"},
      {R"({"cpus": "3-0", "gpus": []})", "in cpus, '3-0'"},
      {R"({"cpus": "0", "cpus": "1"})", "'cpus' twice"},
      {with_gpus("{}"), "gpus[0].uuid is missing"},
      {with_gpus(R"({"uuid": "GPU-1,2"})"), "gpus[0].uuid is 'GPU-1,2'"},
      {with_gpus(R"({"uuid": "GPU-a"}, {"uuid": "gpu-A"})"), "gpus[1].uuid"},
      {with_gpus(R"({"uuid": "GPU-a", "memory_bytes": -1})"), "gpus[0].memory_bytes is '-1'"},
      {with_gpus(R"({"uuid": "GPU-a", "vendor": "intel"})"), "one of: nvidia, amd"},
      {with_gpus(R"({"uuid": "GPU-a", "cpus": "2-5"})"), "within CPUs 0-3"},
      {with_gpus(R"({"uuid": "GPU-a", "numa_node": 2})"), "gpus[0].numa_node is '2'"},
      {std::string(100'000, '['), "nests over 16 deep"},
      {std::string(2'000'000, ' '), "over 1.00 MiB"}};
  ScratchFolder folder;
  for (const auto& [text, message] : cases) {
    const std::string path = folder.write("bad.json", text);
    EXPECT_THAT([&] { (void)load_machine(path); },
                testing::ThrowsMessage<RequestError>(
                    testing::AllOf(testing::HasSubstr(path), testing::HasSubstr(message))));
  }
}

}  // namespace moorage
