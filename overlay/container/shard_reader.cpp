#include "overlay/container/shard_reader.h"

#include "base/buffer.h"
#include "base/error.h"

namespace graftfs {
namespace {

uint64_t read_header_length(const SourceFile& file) {
  Buffer start(std::min<uint64_t>(file.facts().size, 64));
  file.read(0, start.bytes());
  return with_context(file.facts().label,
                      [&] { return header_length(start.bytes(), file.facts().size); });
}

}  // namespace

ShardContents read_shard(const std::shared_ptr<const SourceFile>& file) {
  Buffer json(read_header_length(*file));
  file->read(sizeof(uint64_t), json.bytes());
  const uint64_t data_start = sizeof(uint64_t) + json.size();
  Header header = with_context(file->facts().label, [&] {
    return parse_header(text_of(json.bytes()), file->facts().size - data_start);
  });

  ShardContents contents;
  contents.shard =
      std::make_shared<Shard>(Shard{file, std::move(header.metadata), header.entries.size()});
  contents.tensors.reserve(header.entries.size());
  for (HeaderEntry& entry : header.entries) {
    std::string name = entry.name;
    contents.tensors.push_back(
        {std::move(name), Tensor::stored(contents.shard, std::move(entry), data_start)});
  }
  return contents;
}

}  // namespace graftfs
