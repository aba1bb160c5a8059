// The input is each of the cache's small files in turn. Damage must never pass for a record.

#include "codec/dtype.h"
#include "fs/cache/records.h"
#include "overlay/source/remote/block_log.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

namespace {

void read_records(std::string_view input) {
  const EntryRecord record = decode_entry_record(input);
  const EntryRecord again = decode_entry_record(encode_entry_record(record));
  require(record.reserved <= kMaxBytes && again.reserved == record.reserved &&
          again.kind == record.kind && again.label == record.label);

  const Digest key{1}, other_key{2};
  const std::string note = encode_note(key, input);
  // The fuzzer does learn checksums from comparisons, and a sound note is no damage.
  if (const auto found = decode_note(key, input)) require(encode_note(key, *found) == input);
  require(!decode_note(other_key, note));
  require(decode_note(key, note) == input);

  // An entry that follows any damage is still found, and nothing else is.
  const BlockLog log(key, 4096);
  const std::string text = std::string(input) + log.entry({100, 200, 300});
  BlockIndex index;
  BlockLog::History history;
  require(log.replay(bytes_of(text), index, history) == text.size());
  require(total_length(index.missing({{0, 4096}})) == 4096 - 200 && index.at(100));
}

}  // namespace

FUZZ_TARGET(record) {
  must_accept([&] { read_records(input); });
}
