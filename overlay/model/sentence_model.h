#pragma once

// What sentence-transformers does around a model, as its files beside the weights say.

#include <vector>

#include "overlay/model/checkpoint.h"
#include "overlay/source/file_names.h"

namespace graftfs {

struct SentenceModule {
  std::string kind;    // Such as "Pooling". A class of another package keeps its whole name.
  std::string folder;  // Empty, or with a final slash.
  Json config;         // Empty if the folder has none.
};

struct SentenceModel {
  std::vector<SentenceModule> modules;         // In the order in which they run.
  std::map<std::string, std::string> prompts;  // By name, without the empty ones.
  std::string default_prompt;                  // It goes before a text for which none is named.
  std::optional<uint64_t> truncated_width;
};

// The result has no modules unless the model is one of sentence-transformers.
SentenceModel read_sentence_model(const Checkpoint& model);

// Returns the modes, such as "mean" and "lasttoken", whose vectors a Pooling module joins.
std::vector<std::string> pooling_modes(const SentenceModule& pooling);

// Whether read_sentence_model may read a file of this name.
bool describes_sentence_model(std::string_view file);

}  // namespace graftfs
