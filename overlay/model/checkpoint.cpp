#include "overlay/model/checkpoint.h"

#include <algorithm>

#include "base/error.h"

namespace graftfs {

DataPtr OtherFile::open(const std::string& name) const {
  return content ? content : whole_file_data(folder->open(name));
}

std::string read_small_file(const Data& data, std::string_view where) {
  if (data.size() > kMaxJsonBytes)
    fail("{}: larger than the limit of {} bytes", where, kMaxJsonBytes);
  return read_all(data);
}

Json Checkpoint::read_json(std::string_view file) const {
  const auto found = files.find(file);
  if (found == files.end()) return Json::object();
  const DataPtr data = found->second.open(found->first);
  const std::string where = found->second.content ? found->first : data->origin();
  Json value = parse_json(read_small_file(*data, where), where);
  if (file == kConfigFile && !value.is_object()) fail("{}: not a JSON object", where);
  return value;
}

Json Checkpoint::try_read_json(std::string_view file) const {
  try {
    return read_json(file);
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error&) {
    return Json::object();
  }
}

void Checkpoint::write_json(const Json& value, std::string_view file) {
  std::string text = dump_json(value);
  mode_t mode = 0444;
  if (const auto found = files.find(file); found != files.end()) {
    // The values are compared as text, since otherwise NaN differs from itself and 1 equals 1.0.
    if (text == dump_json(read_json(file))) return;
    mode = found->second.open(found->first)->traits().mode;
  }
  files[std::string(file)] = {nullptr, inline_data(std::move(text), mode)};
}

std::vector<std::string> names_in(const Tensors& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& entry : tensors) names.push_back(entry.first);
  return names;
}

void report_deferred(const Checkpoint& model, Diagnostics& diagnostics) {
  for (const auto& [tensor, diagnostic] : model.deferred)
    if (std::ranges::count(model.tensors, tensor, &Tensors::value_type::second) > 0)
      diagnostics.add(diagnostic);
}

}  // namespace graftfs
