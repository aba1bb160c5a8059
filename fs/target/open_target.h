#pragma once

#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

// The canonical folder of the cache: `given`, or else the default that the environment names.
Path cache_folder(const std::optional<Path>& given);
bool has_default_cache_folder();
// A limit of 0 turns the cache off, and then no folder is needed.
std::shared_ptr<Cache> open_cache(const std::optional<Path>& folder, std::optional<uint64_t> limit);

enum class Reads : uint8_t {
  Headers,
  Data,        // Checks pins, and downloads what the views need from the Hub.
  DataByName,  // Also keeps the tensors by name, as the steps left them.
  DataAndPins  // Also hashes the pinned files whose hashes are remembered.
};

struct OpenOptions {
  Reads reads = Reads::Data;
  unsigned threads = 1;
  std::optional<std::string> view = {};  // Only this view is planned, at the root.
  bool strict = false;
  bool lazy = false;           // Downloads happen on read.
  bool offline = false;        // Only what has been downloaded is used.
  bool confine_links = false;  // Other users will read the views.
  Path destination = {};       // Neither an input nor the cache may lie in it.
  // PlanOptions explains these two.
  std::optional<std::string> single_file = {};
  bool finds_all_inputs = false;
  bool needs_one_view = false;
  // Set if the views will be served, in which case a refused view of `folders` may be left out.
  std::optional<PlanRequest> serving = {};
  bool watch = false;  // The server will plan again when the folders change.
  // Gets each warning, before any download starts.
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

PlanOptions plan_options(const std::shared_ptr<Cache>& cache, const OpenOptions& options);

// The planned views of a target, ready to be read. Every command starts here.
class OpenTarget {
 public:
  // Throws if the target is refused.
  OpenTarget(const Target& target, std::shared_ptr<Cache> cache, const OpenOptions& options);

  const Plan& plan() const { return plan_; }
  // For a caller that needs no engine, or has one that outlives its plans, as a server does.
  Plan take_plan() && { return std::move(plan_); }
  Cache& cache() const { return *cache_; }
  // The threads that compute the views. The first call starts them and sets their purpose.
  Engine& engine(Purpose purpose = Purpose::Read);
  // Ends those threads, until engine() is called again. No work may be under way.
  void end_engine();

 private:
  const std::shared_ptr<Cache> cache_;
  const unsigned threads_;
  Plan plan_;
  std::optional<Engine> engine_;  // Declared last, since its threads read the plan's files.
};

}  // namespace graftfs
