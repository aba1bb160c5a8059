#include <re2/re2.h>

#include "overlay/dialect/gguf/conversion.h"

namespace graftfs {

// llama.cpp tokenizes by words in the name, in any family. With "phi3" or "phi-3" it drops the
// spaces after special tokens, and with "modern-bert" those before [MASK].
void set_model_name(const Checkpoint& source, bool strips_like_phi3, GgufModel& gguf) {
  static const RE2 phi3("(?i)(phi)-?(3)"), modern_bert("(?i)(modern)-(bert)");
  std::string name = source.name;
  if (name.empty()) {
    name = strips_like_phi3 ? text_at(source.read_json(), "model_type") : gguf.architecture();
    if (!strips_like_phi3 && name == "phi3") name = "phi";
  } else {
    RE2::GlobalReplace(&name, modern_bert, "\\1 \\2");
    if (!strips_like_phi3) RE2::GlobalReplace(&name, phi3, "\\1 \\2");
  }
  if (strips_like_phi3 && !RE2::PartialMatch(name, phi3)) name += "-phi3";
  gguf.keys.emplace("general.name", GgufValue(GgufType::String, name));
}

}  // namespace graftfs
