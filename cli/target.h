#pragma once

// What commands share: turning arguments into a cache and a plan.

#include "cli/arguments.h"
#include "fs/cache/cache.h"
#include "overlay/plan/plan.h"

namespace graftfs {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFound = 1;  // diff found differences, or verify a fault.
inline constexpr int kExitFailure = 2;

enum class Reads : uint8_t {
  Headers,
  Data,
  DataByName,  // And keeps the tensors by name, as the steps left them.
  DataAndPins  // Hashes pinned files even if their hashes are remembered.
};

std::shared_ptr<Cache> open_cache(const Arguments& arguments);

// Plans one target and logs its warnings. With Reads::Data, pins are hashed and whatever the
// views need from the Hub is downloaded, unless --lazy was given. No input may lie in
// `destination`.
Plan plan_target(const Arguments& arguments, const Target& target,
                 const std::shared_ptr<Cache>& cache, Reads reads, const Path& destination = {},
                 const PlanRequest& request = {});

// Writes to stdout, and throws if that fails.
void print(std::string_view text);

}  // namespace graftfs
