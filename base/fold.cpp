#include "base/fold.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <span>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

// Further numbers of a name stay as they are, which bounds the depth of the recursion.
constexpr size_t kMaxFoldedNumbers = 8;
constexpr size_t kMaxFoldedDigits = 18;

// A number between separators: that of "layers.3.w" or "blocks_3_w", but not that of "fc1".
struct NameNumber {
  uint64_t value;
  size_t start, digits;
};

struct NumberedName {
  size_t place;
  std::string_view name;
  std::vector<NameNumber> numbers;
};

std::vector<NameNumber> numbers_in(std::string_view name) {
  std::vector<NameNumber> numbers;
  size_t start = 0;
  for (size_t end = 0; end <= name.size() && numbers.size() < kMaxFoldedNumbers; ++end) {
    if (end < name.size() && name[end] != '.' && name[end] != '_' && name[end] != '-') continue;
    uint64_t value = 0;
    if (end > start && end - start <= kMaxFoldedDigits &&
        std::from_chars(name.data() + start, name.data() + end, value).ptr == name.data() + end)
      numbers.push_back({value, start, end - start});
    start = end + 1;
  }
  return numbers;
}

// Equal for the names of one kind that differ only in their numbers.
std::string fold_key(const FoldItem& item, const std::vector<NameNumber>& numbers) {
  std::string key = std::to_string(item.kind.size()) + ':' + item.kind;
  size_t done = 0;
  for (const NameNumber& number : numbers) {
    key.append(std::to_string(number.start - done)).append(":");
    key.append(item.name.substr(done, number.start - done));
    done = number.start + number.digits;
  }
  return key.append("$").append(item.name.substr(done));
}

// Ascending numbers as "0-3,7", or as "0-2,4-6,...,60-62" if they repeat at a fixed step.
std::string number_set(const std::vector<uint64_t>& numbers, size_t digits) {
  std::vector<std::pair<uint64_t, uint64_t>> runs;
  for (const uint64_t number : numbers) {
    if (runs.empty() || runs.back().second + 1 != number) runs.emplace_back(number, number);
    runs.back().second = number;
  }
  bool periodic = runs.size() > 4;
  for (size_t i = 1; periodic && i < runs.size(); ++i) {
    const uint64_t step = runs[1].first - runs[0].first;
    periodic =
        runs[i].first == runs[i - 1].first + step && runs[i].second == runs[i - 1].second + step;
  }
  if (periodic) runs.erase(runs.begin() + 2, runs.end() - 1);
  std::string text;
  for (size_t i = 0; i < runs.size(); ++i) {
    if (i > 0) text += periodic && i == 2 ? ",...," : ",";
    text += fmt::format("{:0{}}", runs[i].first, digits);
    if (runs[i].second > runs[i].first) text += fmt::format("-{:0{}}", runs[i].second, digits);
  }
  return text;
}

// Folds sorted names that agree before number `slot`. The texts start after the number before.
std::vector<Fold> fold_from(std::span<const NumberedName> names, size_t slot) {
  const NumberedName& first = names.front();
  const size_t start =
      slot == 0 ? 0 : first.numbers[slot - 1].start + first.numbers[slot - 1].digits;
  if (slot == first.numbers.size()) {
    Fold fold{std::string(first.name.substr(start)), {}};
    for (const NumberedName& name : names) fold.members.push_back(name.place);
    return {std::move(fold)};
  }

  // The values of this number that are followed by the same text share a row.
  struct Row {
    size_t digits;
    std::vector<uint64_t> values;
    std::vector<std::vector<size_t>> members;  // For each value.
  };
  std::map<std::string, std::vector<Row>> rows_by_tail;
  while (!names.empty()) {
    const NameNumber& number = names.front().numbers[slot];
    const auto end = std::ranges::find_if(names, [&](const NumberedName& name) {
      return name.numbers[slot].value != number.value || name.numbers[slot].digits != number.digits;
    });
    for (Fold& tail : fold_from({names.begin(), end}, slot + 1)) {
      std::vector<Row>& rows = rows_by_tail[tail.text];
      auto row = std::ranges::find_if(rows, [&](const Row& candidate) {
        return std::max(candidate.digits, std::to_string(number.value).size()) == number.digits;
      });
      if (row == rows.end()) row = rows.insert(row, {number.digits, {}, {}});
      row->values.push_back(number.value);
      row->members.push_back(std::move(tail.members));
    }
    names = {end, names.end()};
  }

  const std::string_view head = first.name.substr(start, first.numbers[slot].start - start);
  std::vector<Fold> folds;
  for (auto& [tail, rows] : rows_by_tail) {
    for (Row& row : rows) {
      // "ln_1" and "ln_2" are two things, and not one repeated.
      if (row.values.size() <= (head.ends_with('_') ? 2U : 1U)) {
        for (size_t i = 0; i < row.values.size(); ++i)
          folds.push_back({fmt::format("{}{:0{}}{}", head, row.values[i], row.digits, tail),
                           std::move(row.members[i])});
        continue;
      }
      Fold& fold = folds.emplace_back();
      fold.text = fmt::format("{}[{}]{}", head, number_set(row.values, row.digits), tail);
      for (const std::vector<size_t>& members : row.members)
        fold.members.insert(fold.members.end(), members.begin(), members.end());
    }
  }
  return folds;
}

void sort_folds(std::vector<Fold>& folds, const std::vector<FoldItem>& items) {
  std::ranges::sort(folds, [&](const Fold& left, const Fold& right) {
    const std::string_view one = items[left.members[0]].name, other = items[right.members[0]].name;
    return natural_less(one, other) ||
           (left.members[0] < right.members[0] && !natural_less(other, one));
  });
}

}  // namespace

std::vector<Fold> fold_names(const std::vector<FoldItem>& items) {
  std::unordered_map<std::string, std::vector<NumberedName>> families;
  for (size_t place = 0; place < items.size(); ++place) {
    std::vector<NameNumber> numbers = numbers_in(items[place].name);
    std::vector<NumberedName>& family = families[fold_key(items[place], numbers)];
    family.push_back({place, items[place].name, std::move(numbers)});
  }
  std::vector<Fold> folds;
  for (auto& [key, family] : families) {
    std::ranges::stable_sort(family, [](const NumberedName& left, const NumberedName& right) {
      return std::ranges::lexicographical_compare(
          left.numbers, right.numbers, [](const NameNumber& one, const NameNumber& other) {
            return one.value != other.value ? one.value < other.value : one.digits < other.digits;
          });
    });
    for (Fold& fold : fold_from(family, 0)) folds.push_back(std::move(fold));
  }
  sort_folds(folds, items);
  return folds;
}

std::vector<Fold> unfolded_names(const std::vector<FoldItem>& items) {
  std::vector<Fold> rows;
  rows.reserve(items.size());
  for (size_t place = 0; place < items.size(); ++place)
    rows.push_back({std::string(items[place].name), {place}});
  sort_folds(rows, items);
  return rows;
}

std::vector<std::string> unfold_numbers(std::string_view text) {
  constexpr uint64_t kMostNumbers = 10'000;
  std::vector<std::pair<uint64_t, uint64_t>> runs;
  std::vector<std::string> numbers;
  const size_t digits = text.starts_with('0') ? text.find_first_not_of("0123456789") : 1;
  const auto add = [&](uint64_t first, uint64_t last) {
    if (last - first >= kMostNumbers - numbers.size())
      fail("[{}] stands for more than {} numbers", text, kMostNumbers);
    runs.emplace_back(first, last);
    for (uint64_t step = 0; step <= last - first; ++step)
      numbers.push_back(fmt::format("{:0{}}", first + step, std::min(digits, text.size())));
  };
  bool periodic = false;
  for (size_t start = 0, end = 0; start <= text.size(); start = end + 1) {
    end = std::min(text.find(',', start), text.size());
    const std::string_view run = text.substr(start, end - start);
    if (run == "..." && runs.size() == 2 && runs[1].first > runs[0].first && end < text.size()) {
      periodic = true;
      continue;
    }
    const size_t dash = run.find('-');
    const auto first = parse_unsigned(run.substr(0, dash));
    const auto last = dash == std::string_view::npos ? first : parse_unsigned(run.substr(dash + 1));
    if (!first || !last || *last < *first) return {};
    for (const uint64_t step = periodic ? runs[1].first - runs[0].first : 0;
         periodic && runs.back().first<*first&& * first - runs.back().first> step;)
      add(runs.back().first + step, runs.back().second + step);
    add(*first, *last);
  }
  return numbers;
}

}  // namespace graftfs
