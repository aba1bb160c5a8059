#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "overlay/model/checkpoint.h"

namespace graftfs {

enum class QuantMethod : uint8_t {
  Undeclared,
  Mlx,
  CompressedTensors,
  Fp8,
  Mxfp4,
  ModelOpt,
  Gptq,
  Awq,
  AutoRound,
  Bitsandbytes,
  Ggml,  // Its weights declare themselves, by their dtypes.
  Other
};

// How GPTQ, AWQ and AutoRound lay out their codes, and what they store for a zero point z.
enum class ColumnLayout : uint8_t {
  None,
  Awq,
  Gptq,            // z.
  GptqLessOne,     // z - 1, where a z of 0 borrows from the next in its word.
  GptqModelEarly,  // The same, but with constants of its own at 3 bits.
  GptqModelLate    // z - 1, without borrowing.
};

// What a model's JSON files say about its quantization.
struct Declaration {
  QuantMethod method = QuantMethod::Undeclared;
  std::string name;  // The method's name, for messages.
  Json config;       // MLX's `quantization`, else `quantization_config`. Null if absent.
  Json side_files;   // The method's own files, such as quantize_config.json, by name. Or null.
  ColumnLayout layout = ColumnLayout::None;
  // The weights that it was written for, each with its stored_state. Only some methods have them.
  std::shared_ptr<const std::map<std::string, std::string>> written_for = nullptr;

  // Returns `config`, unless it is null, and then each of the side files.
  std::vector<Json*> places();
  std::vector<const Json*> places() const;

  // Returns the first value that a place has for the key, or null.
  const Json& setting(std::string_view key) const;
};

// Whether the method's own code chooses the layers to quantize, so that its lists name only the
// exceptions to that choice.
constexpr bool lists_only_exceptions(QuantMethod method) {
  return method == QuantMethod::Gptq || method == QuantMethod::Awq ||
         method == QuantMethod::AutoRound || method == QuantMethod::Bitsandbytes;
}

Declaration read_declaration(const Checkpoint& checkpoint);

// Writes to the places that hold a declaration now, else to the usual ones.
void write_declaration(Checkpoint& checkpoint, const Declaration& declaration);
void erase_declaration(Checkpoint& checkpoint);

// Returns the value if it is a positive integer of at most 2^30, and otherwise 0.
uint64_t count_in(const Json& value);
std::vector<std::string> texts_in(const Json& list);

}  // namespace graftfs
