#pragma once

#include <map>

#include "overlay/recipe/node.h"
#include "overlay/source/folder.h"

namespace graftfs {

inline constexpr std::string_view kCardFile = "README.md";

// The front matter of a source's model card. Whatever cannot be read counts as absent.
class SourceCard {
 public:
  explicit SourceCard(Folder& folder);

  // Returns the value of a key, or the texts in its list.
  std::vector<std::string> texts(std::string_view key) const;
  // Returns the first of those, or "".
  std::string text(std::string_view key) const;
  // Returns what the card calls the model, or "".
  std::string model_name() const;

  // Why some or all of it could not be read, or "".
  const std::string& fault() const { return fault_; }
  mode_t mode() const { return mode_; }

 private:
  void read(const SourceFile& file);

  std::map<std::string, Node, std::less<>> keys_;
  std::string fault_;
  mode_t mode_ = 0444;
};

// Whether it is named as a licence or a notice is, at the top of a model's folder.
bool is_licence_file(std::string_view path);

}  // namespace graftfs
