#pragma once

#include "fs/tree/view_records.h"

namespace graftfs {

// All that the kernel may know of a view: its files' names, sizes, modes, digests and time.
Json outline_of(const ServedView& view);

// Makes a predecessor's plan again from its journal, and believes only the files that come out as
// their outline has them.
class Replay {
 public:
  // `views` are all that the plan had.
  Replay(const MakePlan& make_plan, std::shared_ptr<Journal> journal,
         const std::set<std::string>& views);

  struct Remade {
    ServedViewPtr view;
    std::string loss;  // Why some of its files fail, if they do.
  };
  Remade remake(const Json& outline, uint64_t generation, Engine& engine, Ledger& ledger);

 private:
  // Returns the error, if there is one.
  std::string plan(const std::set<std::string>& views);

  const MakePlan& make_plan_;
  const std::shared_ptr<Journal> journal_;
  std::map<std::string, View> planned_;
};

}  // namespace graftfs
