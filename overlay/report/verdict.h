#pragma once

// What `verify` finds.

#include <map>

#include "overlay/container/view_file.h"
#include "overlay/report/json_writer.h"
#include "overlay/report/terminal.h"

namespace graftfs {

using FileHashes = std::map<const ViewFile*, Digest>;

struct Fault {
  enum class Kind : uint8_t { Pin, Value, Read, Cache };

  Kind kind;
  std::string file, tensor;  // Empty where there is none.
  std::string message;
};

struct Verdict {
  std::vector<Fault> faults;
  uint64_t files = 0, tensors = 0, bytes = 0;
  FileHashes hashes;  // Filled on request, and valid only if there are no faults.
};

std::string verdict_text(const Verdict& verdict, const Terminal& terminal);
void write_verdict_json(const Verdict& verdict, const TextSink& sink);

}  // namespace graftfs
