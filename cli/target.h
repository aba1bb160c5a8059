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

// No input may lie in `destination`.
PlanOptions plan_options(const Arguments& arguments, const std::shared_ptr<Cache>& cache,
                         Reads reads, const Path& destination = {});
// The same for the target of `mount` or `run`.
PlanOptions serving_options(const Arguments& arguments, const std::shared_ptr<Cache>& cache,
                            const Path& folder, const PlanRequest& request = {});

// Plans one target and logs its warnings. With Reads::Data, pins are hashed and whatever the
// views need from the Hub is downloaded, unless --lazy was given.
Plan plan_target(const Arguments& arguments, const Target& target, const PlanOptions& options,
                 bool is_replay = false);
inline Plan plan_target(const Arguments& arguments, const Target& target,
                        const std::shared_ptr<Cache>& cache, Reads reads) {
  return plan_target(arguments, target, plan_options(arguments, cache, reads));
}

// Writes to stdout, and throws if that fails.
void print(std::string_view text);

}  // namespace graftfs
