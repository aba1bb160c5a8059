// The input is a config.json. Whatever is accepted must keep its values when it is written again.

#include "base/json.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(config) {
  Json config = parse_json(input, "config.json");
  const std::string text = dump_json(config);
  require(must_accept([&] { return dump_json(parse_json(text, "config.json")); }) == text);
  make_path(config, "text_config.hidden_size") = 8;
  require(*find_path(config, "text_config.hidden_size") == 8);
}
