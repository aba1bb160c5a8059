#include "overlay/recipe/context.h"

#include "base/text.h"

namespace graftfs {
namespace {

Json referenced_document(const Node& reference, const std::string& file, StepContext& context) {
  if (const Node* from = reference.find("from")) {
    const Checkpoint holder = context.load(*from, {.kind = LoadRequest::Kind::FilesOnly});
    if (!holder.files.contains(file)) {
      const FolderPtr folder = holder.files.empty() ? nullptr : holder.files.begin()->second.folder;
      reference.refuse("$ref: {} has no file '{}'", folder ? folder->label() : "its source", file);
    }
    return holder.read_json(file);
  }
  const Path path = context.resolve_path(reference, file);
  return parse_json(context.read_input(reference, path), path.native());
}

Json resolve_reference(const Node& reference, StepContext& context) {
  reference.allow_keys({"$ref", "default", "from"});
  const std::string& text = reference.at("$ref").text();
  const size_t hash = text.rfind('#');
  const Json document = referenced_document(reference, text.substr(0, hash), context);
  try {
    const Json::json_pointer pointer(hash == std::string::npos ? "" : text.substr(hash + 1));
    if (document.contains(pointer)) return document.at(pointer);
  } catch (const Json::exception&) {
    reference.refuse("$ref: '{}' is not of the form FILE#/json/pointer", text);
  }
  const Node* fallback = reference.find("default");
  if (fallback == nullptr) reference.refuse("$ref: there is nothing at '{}', and no default", text);
  return resolve_value(*fallback, context);
}

}  // namespace

Json resolve_value(const Node& node, StepContext& context) {
  if (node.find("$ref") != nullptr) return resolve_reference(node, context);
  if (const Node* path = node.find("$path")) {
    node.allow_keys({"$path"});
    const Path absolute = context.resolve_path(*path, path->text()).lexically_normal();
    return (absolute.has_filename() ? absolute : absolute.parent_path()).native();
  }
  if (const Node* file = node.find("$text")) {
    node.allow_keys({"$text"});
    const Path path = context.resolve_path(*file, file->text());
    return with_context(path.native(),
                        [&] { return as_text_file(context.read_input(*file, path)); });
  }
  if (node.is_list()) {
    Json list = Json::array();
    for (const Node& item : node.items()) list.push_back(resolve_value(item, context));
    return list;
  }
  if (!node.is_map()) return node.json();
  Json object = Json::object();
  for (const auto& [key, value] : node.entries())
    object[key.text()] = resolve_value(value, context);
  return object;
}

}  // namespace graftfs
