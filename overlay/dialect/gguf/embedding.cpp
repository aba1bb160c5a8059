// Gives a GGUF model the pooling and the dense layers of a sentence-transformers model.

#include <fmt/format.h>

#include <algorithm>

#include "codec/safetensors.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/model/sentence_model.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Returns the matrix of a Dense module, or null if its file holds none in floats.
std::optional<Tensor> dense_matrix(const Checkpoint& model, const SentenceModule& dense) {
  const auto file = model.files.find(dense.folder + single_shard_name("model"));
  if (file == model.files.end()) return std::nullopt;
  const DataPtr data = file->second.open(file->first);
  return with_context(data->origin(), [&]() -> std::optional<Tensor> {
    const std::string start = read_all(*slice(data, 0, std::min<uint64_t>(data->size(), 64)));
    const uint64_t length = header_length(bytes_of(start), data->size()),
                   first = sizeof(uint64_t) + length;
    const Header header =
        parse_header(read_all(*slice(data, sizeof(uint64_t), length)), data->size() - first);
    for (const HeaderEntry& entry : header.entries)
      if (entry.name == "linear.weight" && entry.shape.size() == 2 && is_plain_float(entry.dtype))
        return Tensor(entry.dtype, entry.shape,
                      slice(data, first + entry.begin, entry.end - entry.begin));
    return std::nullopt;
  });
}

class EmbeddingWriter {
 public:
  EmbeddingWriter(const Checkpoint& source, Checkpoint& result, Diagnostics& diagnostics)
      : source_(source),
        sentence_(read_sentence_model(source)),
        result_(result),
        gguf_(gguf_of(result)),
        diagnostics_(diagnostics) {}

  void run() {
    if (sentence_.modules.empty()) return add_bare_pooling();
    for (const SentenceModule& module : sentence_.modules) {
      // llama.cpp's programs scale each vector to length one, unless they are told not to.
      if (module.kind == "Normalize" || module.kind == "Dropout") continue;
      if (module.kind == "Transformer" && &module == &sentence_.modules.front())
        check_input(module.config);
      else if (module.kind == "Pooling" && !is_pooled_)
        add_pooling(module);
      else if (module.kind == "Dense" && is_pooled_)
        dense_.push_back(&module);
      else
        lose(fmt::format("the module {:.100}", module.kind));
    }
    if (!dense_.empty() && !add_dense())
      lose(fmt::format("the Dense module in {:.100}", dense_.front()->folder));
    if (sentence_.truncated_width.value_or(UINT64_MAX) < gguf_.count("embedding_length"))
      lose("truncate_dim");
    if (!sentence_.default_prompt.empty())
      lose(fmt::format("the default prompt {:.200}", Json(sentence_.default_prompt).dump()));
    for (const auto& [name, prompt] : sentence_.prompts)
      diagnostics_.report(code::kStepNote,
                          "GGUF holds no prompts, so put {:.200} before each '{:.100}' yourself",
                          Json(prompt).dump(), name);
  }

 private:
  void lose(const std::string& what) {
    diagnostics_.report(code::kLostModule,
                        "llama.cpp would give other embeddings, since its {} has no place for {}",
                        gguf_.architecture(), what);
  }

  void check_input(const Json& config) {
    if (value_at(config, "do_lower_case") == true) lose("do_lower_case");
    if (find_path(config, "modality_config.message") != nullptr)
      lose("the chat template that sentence-transformers puts around each text");
    for (const char* name : {"config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"})
      for (const auto& entry : value_at(config, name).items())
        if (!is_one_of(entry.key(),
                       {"trust_remote_code", "padding_side", "model_max_length", "use_cache"}))
          lose(fmt::format("{:.100} in the Transformer module's {}", entry.key(), name));
  }

  void set_pooling(const std::string& mode) {
    constexpr std::array<std::string_view, 4> kByNumber{"none", "mean", "cls", "lasttoken"};
    const auto* found = std::ranges::find(kByNumber, mode);
    if (found == kByNumber.end()) return lose(fmt::format("pooling by {:.100}", mode));
    gguf_.set_count(kPoolingKey, found - kByNumber.begin());
  }

  void add_pooling(const SentenceModule& module) {
    is_pooled_ = true;
    if (module.config.empty())
      return lose(fmt::format("a pooling whose {:.100}{} is missing", module.folder, kConfigFile));
    const std::string mode = fmt::format("{}", fmt::join(pooling_modes(module), " and "));
    set_pooling(mode);
    if (value_at(module.config, "include_prompt") == false && mode != "lasttoken" &&
        !sentence_.prompts.empty())
      lose("a pooling that leaves out the prompt");
  }

  void add_bare_pooling() {
    const std::string mode = text_at(source_.read_json(kEmbeddingConfigFile), "pooling");
    if (!mode.empty()) set_pooling(mode == "last_token" ? "lasttoken" : mode);
  }

  // llama.cpp takes up to two bare matrices, which must lead back to the model's own width.
  bool add_dense() {
    if (!gguf_.family().contains("is_encoder") || dense_.size() > 2) return false;
    std::vector<Tensor> matrices;
    uint64_t width = gguf_.count("embedding_length");
    for (const SentenceModule* module : dense_) {
      const Json& config = module->config;
      const auto matrix = dense_matrix(source_, *module);
      if (!matrix || matrix->shape()[1] != width || value_at(config, "bias") != false ||
          value_at(config, "use_residual") == true ||
          !text_at(config, "activation_function").ends_with(".Identity") ||
          !is_one_of(text_at(config, "module_input_name"), {"", "sentence_embedding"}))
        return false;
      width = matrix->shape()[0];
      matrices.push_back(*matrix);
    }
    if (width != gguf_.count("embedding_length")) return false;
    for (size_t i = 0; i < matrices.size(); ++i) {
      const std::string name = fmt::format("dense_{}", i + 2);
      gguf_.set_count(name + "_feat_in", matrices[i].shape()[1]);
      gguf_.set_count(name + "_feat_out", matrices[i].shape()[0]);
      add_tensor(result_.tensors, name + ".weight", matrices[i]);
    }
    return true;
  }

  const Checkpoint& source_;
  const SentenceModel sentence_;
  Checkpoint& result_;
  GgufModel& gguf_;
  Diagnostics& diagnostics_;
  bool is_pooled_ = false;
  std::vector<const SentenceModule*> dense_;
};

}  // namespace

void add_embedding_modules(const Checkpoint& source, Checkpoint& result, Diagnostics& diagnostics) {
  EmbeddingWriter(source, result, diagnostics).run();
}

}  // namespace graftfs
