#pragma once

#include <map>
#include <string>

#include "records/findings.hpp"

// Findings in words. Everything returned is safe to print on a terminal.

namespace moorage::status {

/// Names such as "GPU 4", by UUID. A device without one is called by its UUID alone.
using DeviceNames = std::map<std::string, std::string>;

/// "stray_context" and so on.
[[nodiscard]] const char* name_of(Finding::Kind kind);
[[nodiscard]] std::string device_text(const std::string& uuid, const DeviceNames& names);
/// "rank 3", "ranks 1, 2 and 3", "ranks 0-7 and 12", "pids 40 and 41".
[[nodiscard]] std::string who(const std::vector<Process>& processes);
/// On one line: "train.py:3: import spacy".
[[nodiscard]] std::string line_text(const Site& site);
/// Indented lines: the user's line, the imports that led there and the library beneath.
[[nodiscard]] std::string site_text(const Site& site, std::string_view indent);

[[nodiscard]] std::string summary_of(const Finding& finding, const DeviceNames& names);
[[nodiscard]] std::string cost_of(const Finding& finding);
[[nodiscard]] std::string fix_for(const Finding& finding);
/// All of it, in a few lines.
[[nodiscard]] std::string describe(const Finding& finding, const DeviceNames& names = {});

/// Why nothing is known of a program that ran without the guard.
[[nodiscard]] std::string unseen_text(const std::string& program);

}  // namespace moorage::status
