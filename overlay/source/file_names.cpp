#include "overlay/source/file_names.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <algorithm>

#include "base/file.h"
#include "overlay/source/folder.h"

namespace graftfs {
namespace {

constexpr std::string_view kWeightsExtensions =
    R"(\.(bin|pt|pth|ckpt|h5|msgpack|ot|npz|tflite|pdparams|gguf|ggml|onnx|onnx_data))";

bool path_matches(std::string_view path, const RE2& expression) {
  return RE2::FullMatch({path.data(), path.size()}, expression);
}

}  // namespace

std::vector<std::string> top_level_files(const Folder& folder, std::string_view ending) {
  std::vector<std::string> found;
  for (const std::string& name : folder.names())
    if (name.ends_with(ending) && !name.starts_with('.') && name.find('/') == std::string::npos)
      found.push_back(name);
  return found;
}

bool is_valid_stem(std::string_view stem) {
  return !stem.empty() && stem.find('/') == std::string_view::npos &&
         is_plain_relative_path(shard_name(stem, 1, 1));
}

std::string single_shard_name(std::string_view stem) {
  return fmt::format("{}{}", stem, kShardEnding);
}

std::string shard_name(std::string_view stem, size_t number, size_t total) {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, number, total, kShardEnding);
}

std::string index_name(std::string_view stem) {
  // A variant, as in model.bf16.safetensors, stands in another place in the index's name.
  static const RE2 with_variant(R"((model|diffusion_pytorch_model)\.(\w+))");
  std::string base, variant;
  if (RE2::FullMatch({stem.data(), stem.size()}, with_variant, &base, &variant))
    return fmt::format("{}{}.index.{}.json", base, kShardEnding, variant);
  return fmt::format("{}{}", stem, kIndexEnding);
}

std::vector<std::string> parts_of_split(const std::string& name) {
  static const RE2 form(R"((?s)(.*)-(\d{5})-of-(\d{5})\.gguf)");
  std::string stem;
  unsigned own = 0, total = 0;
  if (!RE2::FullMatch(name, form, &stem, &own, &total) || own == 0 || own > total) return {name};
  std::vector<std::string> parts;
  for (unsigned number = 1; number <= total; ++number)
    parts.push_back(fmt::format("{}-{:05}-of-{:05}{}", stem, number, total, kGgufEnding));
  return parts;
}

std::string npy_name(std::string_view tensor) {
  std::string name;
  for (const char c : tensor) {
    const auto byte = static_cast<uint8_t>(c);
    if (c == '/' || c == '%' || byte < ' ' || byte == 0x7f) {
      name += fmt::format("%{:02X}", byte);
    } else {
      name += c;
    }
  }
  return name + ".npy";
}

std::string top_entry(const std::string& path) {
  return path.substr(0, std::min(path.find('/'), path.size()) + 1);
}

bool is_reserved_path(std::string_view path) {
  return fmt::format("/{}/", path).find(fmt::format("/{}/", kInspectionFolder)) !=
         std::string::npos;
}

bool is_shard_name(std::string_view name) {
  static const RE2 form(R"([^./][^/]*\d+-of-\d+\.(safetensors|bin|gguf))");
  return path_matches(name, form);
}

bool is_temporary_name(std::string_view name) {
  static const RE2 form(
      R"(\.tmp\w+|\..*\.(safetensors|bin|gguf)\.\w{6})"
      R"(|.*\.(safetensors|bin|gguf)\.(\w+\.)?(tmp|temp|part|partial|incomplete))");
  return path_matches(name, form);
}

bool has_torch_ending(std::string_view path) {
  constexpr std::string_view kEndings[] = {".bin", ".pt", ".pth", ".ckpt", ".pth.tar"};
  return std::ranges::any_of(kEndings, [&](auto ending) { return path.ends_with(ending); });
}

bool has_source_ending(std::string_view path) {
  return path.ends_with(kShardEnding) || path.ends_with(kGgufEnding) || has_torch_ending(path);
}

bool has_weights_extension(std::string_view path) {
  static const RE2 form(fmt::format(".*{}", kWeightsExtensions));
  return path_matches(path, form);
}

bool stands_for_weights(std::string_view path) {
  // Other subfolders, and files such as speakers.pt, are parts that the model needs as well.
  static const RE2 form(fmt::format(
      R"([^/]*\.safetensors(\.index(\.\w+)?\.json)?)"
      R"(|[^/]*(model|consolidated|weights|checkpoint)[^/]*{}(\.index(\.\w+)?\.json)?)"
      R"(|.*\.(gguf|ggml)|[^/]*\.(onnx|onnx_data|tflite))"
      R"(|(onnx|original|openvino|coreml|metal|\.git|\.cache)/.*|adapter_config\.json|{})",
      kWeightsExtensions, kManifestFile));
  return path_matches(path, form);
}

bool holds_weights_of_a_part(std::string_view path) {
  return path.find('/') != std::string_view::npos && !stands_for_weights(path) &&
         (path.ends_with(kShardEnding) || has_weights_extension(path));
}

bool is_usual_weights(std::string_view name) {
  static const RE2 form(
      R"([^.].*\.(safetensors|gguf)|(diffusion_)?pytorch_model(-\d+-of-\d+)?\.bin)");
  return path_matches(name, form) && !name.starts_with(kAdapterStem);
}

bool names_latest_save(std::string_view name) {
  return name == "latest" || name == "latest_checkpointed_iteration.txt";
}

bool is_training_state(std::string_view path) {
  static const RE2 form(
      R"((.*/)?(trainer_state\.json|latest_checkpointed_iteration\.txt|\.metadata|[^/]*\.distcp)"
      R"(|[^/]*(optim|scheduler|scaler|rng_state|random_states|extra_state)[^/]*\.(pt|pth|bin|pkl|safetensors))"
      R"(|(global_step_?|optimizer_|checkpoint-|iter_)\d+/.*))",
      RE2::Latin1);
  return path_matches(path, form);
}

bool describes_training(std::string_view path) {
  static const RE2 form(
      R"(README\.md|mergekit_config\.ya?ml|trainer_state\.json|latest|zero_to_fp32\.py)"
      R"(|(optimizer|scheduler|scaler|rng_state|random_states|training_args)(_\d+)?\.(pt|pth|bin|pkl))"
      R"(|(global_step\d+|optimizer_\d+|checkpoint-\d+)/.*)");
  return path_matches(path, form);
}

}  // namespace graftfs
