#include "overlay/dialect/gguf/conversion.h"

namespace graftfs {

// Where the name has "phi3" in it, llama.cpp drops the spaces after special tokens, in any family.
void set_model_name(const Checkpoint& source, bool strips_like_phi3, GgufModel& gguf) {
  const std::string model_type = text_at(source.read_json(), "model_type");
  std::string name = gguf.architecture();
  if (strips_like_phi3 && model_type != "phi3") name = model_type + "-phi3";
  if (!strips_like_phi3 && name == "phi3") name = "phi";
  gguf.keys.emplace("general.name", GgufValue(GgufType::String, name));
}

}  // namespace graftfs
