#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graftfs {

struct FoldItem {
  std::string_view name;
  std::string kind = {};  // Only items of one kind fold together.
};

// Names that differ only in their numbers, as "layers.[0-63].experts.[0-7].w1.weight". The text
// stands for exactly its members: every combination of its sets.
struct Fold {
  std::string text;
  std::vector<size_t> members;  // Places in the list that was folded, in natural order.
};

// In natural order of their first members.
std::vector<Fold> fold_names(const std::vector<FoldItem>& items);
// Like fold_names, but gives each name a row of its own.
std::vector<Fold> unfolded_names(const std::vector<FoldItem>& items);

// The numbers that a fold's "0-3,7" or "0,2,...,8" stands for. Empty for any other text.
std::vector<std::string> unfold_numbers(std::string_view text);

}  // namespace graftfs
