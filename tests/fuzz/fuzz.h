#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

// Each target defines this. It may throw graftfs::Error, which is a refusal; anything else that
// it throws is a finding.
void fuzz(std::string_view input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

// For input that graftfs wrote itself, where a refusal is a finding too.
// NOLINTNEXTLINE(bugprone-exception-escape): ending the process is the report.
auto must_accept(const auto& parse) noexcept { return parse(); }
