// The input is a shard index. Whatever is accepted must be JSON with those very entries.

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "codec/safetensors.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(index) {
  std::map<std::string, std::string> entries;
  parse_index(input, [&](std::string&& tensor, std::string_view file) {
    if (is_plain_relative_path(file)) {
      const Path joined = Path("/model") / file;
      require(joined.lexically_normal() == joined && is_within(joined, "/model"));
    }
    entries[tensor] = file;
  });
  require(nlohmann::json::parse(input).at("weight_map") == nlohmann::json(entries));
}
