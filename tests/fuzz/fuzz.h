#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

// A target may throw graftfs::Error, which is a refusal; anything else that it throws is a finding.
using FuzzTarget = void (*)(std::string_view input);

bool add_fuzz_target(std::string_view name, FuzzTarget target);

// Starts the definition of the target whose seeds are in seeds/NAME.
#define FUZZ_TARGET(name)                                                      \
  static void fuzz_##name(std::string_view input);                             \
  static const bool has_##name##_target = add_fuzz_target(#name, fuzz_##name); \
  static void fuzz_##name(std::string_view input)

inline void require(bool holds) {
  if (!holds) std::abort();
}

// For input that graftfs wrote itself, where a refusal is a finding too.
// NOLINTNEXTLINE(bugprone-exception-escape): ending the process is the report.
auto must_accept(const auto& parse) noexcept { return parse(); }
