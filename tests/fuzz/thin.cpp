// The input is the record of a thin folder. Whatever is accepted must be written back as it is.

#include "overlay/plan/recipe.h"
#include "overlay/plan/thin_record.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(thin) {
  const ThinRecord record = parse_thin_record(input, "graftfs.json");
  const std::string text = thin_record_text(record);
  require(thin_record_text(parse_thin_record(text, "graftfs.json")) == text);
  Recipe recipe{.document = record.recipe};
  Journal journal;
  parse_views(recipe, journal);
}
