#include "overlay/format/torch_files.h"

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "codec/torch_tensor.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

bool has_name_like(const Folder& folder, const RE2& form) {
  return std::ranges::any_of(folder.names(),
                             [&](const std::string& name) { return RE2::FullMatch(name, form); });
}

void refuse_distributed(const Folder& folder) {
  static const RE2 dcp(R"(([^/]*/)?[^/]*\.distcp)");
  static const RE2 deepspeed(R"(([^/]*/)?[^/]*zero_pp_rank_\d+_mp_rank_\d+_\w+_states\.pt)");
  static const RE2 second_rank(R"(consolidated\.01\.pth|[^/]*rank_?0*1(\D.*)?\.(pt|bin))");
  const std::string& label = folder.label();
  for (const std::string& name : folder.names()) {
    if (!RE2::FullMatch(name, dcp)) continue;
    const bool is_file = label.ends_with(name);
    fail(
        "{}: a distributed checkpoint; convert it with `from "
        "torch.distributed.checkpoint.format_utils import dcp_to_torch_save; "
        "dcp_to_torch_save({}, \"converted.pt\")`",
        label,
        python_string(((is_file ? Path(label) : Path(label) / name).parent_path() / ".")
                          .lexically_normal()
                          .native()));
  }
  if (has_name_like(folder, deepspeed))
    fail("{}: {}", label,
         deepspeed_refusal(std::ranges::binary_search(folder.names(), "latest")
                               ? python_string(label)
                               : "CHECKPOINT_FOLDER"));
  if (folder.names().size() > 1 && has_name_like(folder, second_rank))
    fail("{}: a distributed checkpoint, with a file for each rank; {}", label, kSaveWholeModel);
}

}  // namespace

std::optional<WeightFiles> find_torch_files(const Folder& folder) {
  constexpr std::pair<std::string_view, std::string_view> kStems[] = {
      {"pytorch_model", "model"},
      {"diffusion_pytorch_model", "diffusion_pytorch_model"},
      {kAdapterStem, kAdapterStem}};
  const auto has = [&](const std::string& name) {
    return std::ranges::binary_search(folder.names(), name);
  };
  WeightFiles files{.container = &kTorch, .sound = false};
  for (const auto& [theirs, ours] : kStems) {
    const std::string single = fmt::format("{}.bin", theirs), index = single + ".index.json";
    files.stem = ours;
    // transformers too takes the single file first.
    if (has(single))
      files.shards = {single};
    else if (has(index))
      files.index = index;
    else
      continue;
    return files;
  }
  refuse_distributed(folder);
  files.stem = "model";
  files.shards = top_level_files(folder, "");
  std::erase_if(files.shards, [&](const std::string& name) {
    return !has_torch_ending(name) || (describes_training(name) && folder.names().size() > 1);
  });
  if (files.shards.empty()) return std::nullopt;
  // Shards without their index.
  static const RE2 numbered(R"(pytorch_model-\d+-of-\d+\.bin)");
  if (files.shards.size() > 1 &&
      !std::ranges::all_of(files.shards, [](auto& name) { return RE2::FullMatch(name, numbered); }))
    fail("{0}: both {1} and {2} could be the model; name one, as in {0}/{1}", folder.label(),
         files.shards[0], files.shards[1]);
  return files;
}

std::string deepspeed_refusal(std::string_view folder) {
  return fmt::format(
      "a distributed checkpoint of DeepSpeed; convert it with `import torch; from "
      "deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as load; "
      "torch.save(load({}), \"converted.pt\")`",
      folder);
}

std::string python_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace graftfs
