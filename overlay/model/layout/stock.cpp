#include "overlay/model/layout/stock.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/ties.h"

namespace graftfs {
namespace {

constexpr uint64_t kAnyNumber = UINT64_MAX;
// It stands for a place in a list while a name is translated.
constexpr std::string_view kPlaceholder = "987654";

// A name with `#` for each number, and those numbers. A `#` of its own is kAnyNumber.
struct NameKind {
  std::string text;
  std::vector<uint64_t> numbers;

  void read(std::string_view name) {
    text.clear();
    numbers.clear();
    size_t copied = 0;
    for (size_t at = 1; at < name.size(); ++at) {
      if (name[at] > '9' || (name[at] < '0' && name[at] != '#')) continue;
      if (name[at - 1] != '.' && !name.substr(0, at).ends_with(".expert_")) continue;
      const std::string_view word = name.substr(at, name.find('.', at) - at);
      const auto number = word == "#" ? kAnyNumber : parse_unsigned(word);
      if (!number) continue;
      numbers.push_back(*number);
      text.append(name.substr(copied, at - copied)) += '#';
      copied = at += word.size();
    }
    text.append(name.substr(copied));
  }
};

std::string with_each(std::string_view text, std::string_view from, std::string_view to) {
  return fmt::format("{}", fmt::join(split_at(text, from), to));
}

// Loaders that turn a tensor take it either way round.
bool fits_in_some_order(Shape shape, const ImpliedTensor& implied) {
  if (shape.size() != implied.shape->size()) return false;
  return std::ranges::all_of(*implied.shape, [&](const Side& side) {
    const auto found = std::ranges::find(shape, side.value_or(0));
    if (found == shape.end()) return !side;
    shape.erase(found);
    return true;
  });
}

class StockTaking {
 public:
  StockTaking(const Tensors& tensors, const ModelLayout& layout, const Inventory& inventory,
              const Leeway& leeway)
      : tensors_(tensors), layout_(layout), inventory_(inventory), leeway_(leeway) {
    for (const ImpliedTensor& implied : inventory.tensors) add_spelling(implied.name, implied);
  }

  Stock run() {
    for (const auto& entry : tensors_) count(entry);
    for (const auto& [implied, layers] : held_) {
      for (const auto& [layer, entries] : layers) {
        if (!implied->group.empty()) groups_.emplace(implied->group, layer);
        layers_[list_of(*implied)].insert(layer);
      }
    }
    for (const ImpliedTensor& implied : inventory_.tensors)
      if (!implied.group.empty()) find_missing(implied);
    if (!leeway_.has_own_names) find_unused();
    return std::move(found_);
  }

 private:
  struct Spelling {
    std::vector<uint64_t> numbers;
    const ImpliedTensor* implied;
  };

  struct Match {
    const ImpliedTensor* implied = nullptr;
    uint64_t layer = 0, entry = 0;
  };

  static std::string_view list_of(const ImpliedTensor& implied) {
    return std::string_view(implied.name).substr(0, implied.name.find('#') + 1);
  }

  void add_spelling(std::string_view name, const ImpliedTensor& implied) {
    kind_.read(name);
    if (std::ranges::count(kind_.numbers, kAnyNumber) == std::ssize(implied.lengths))
      spellings_[kind_.text].push_back({kind_.numbers, &implied});
  }

  Match match_exactly(std::string_view name) {
    kind_.read(name);
    const auto spellings = spellings_.find(kind_.text);
    if (spellings == spellings_.end()) return {};
    for (const auto& [numbers, implied] : spellings->second) {
      Match match{implied};
      size_t places = 0;
      for (size_t at = 0; at < numbers.size(); ++at) {
        if (numbers[at] == kAnyNumber)
          (places++ == 0 ? match.layer : match.entry) = kind_.numbers[at];
        else if (numbers[at] != kind_.numbers[at])
          match.implied = nullptr;
      }
      if (match.implied != nullptr) return match;
    }
    return {};
  }

  // Also finds a tensor under any other name by which transformers loads it.
  Match match(std::string_view given) {
    if (const Match exact = match_exactly(given); exact.implied != nullptr) return exact;
    const NameMap names = layout_.names();
    if (!std::exchange(knows_all_spellings_, true))
      for (const bool is_in_memory : {true, false})
        for (const ImpliedTensor& each : inventory_.tensors)
          if (each.is_in_memory == is_in_memory)
            add_spelling(with_each(names.canonical(with_each(each.name, "#", kPlaceholder)),
                                   kPlaceholder, "#"),
                         each);
    // It adds or drops the prefix of a backbone, as the class needs.
    const std::string name = names.modernized(given);
    const Names forms{name, fmt::format("{}.{}", layout_.family().prefix, name),
                      std::string(names.without_prefix(name))};
    for (const bool is_renamed : {false, true})
      for (const std::string& form : forms)
        if (const Match found = match_exactly(is_renamed ? names.canonical(form) : form);
            found.implied != nullptr)
          return found;
    return {};
  }

  void count(const Tensors::value_type& entry) {
    const auto& [name, tensor] = entry;
    Match found = match(name);
    const bool is_stranger = found.implied == nullptr;
    // The codes of a packed weight have a name of their own, such as qweight.
    if (is_stranger && leeway_.is_packed &&
        !contains_any(leaf_of(name), {"bias", "scale", "zero", "idx"}))
      found = match(std::string(parent_of(name)) + ".weight");
    if (found.implied == nullptr) return meet_stranger(entry);
    const ImpliedTensor& implied = *found.implied;
    if (is_past(implied, 0, found.layer)) return;
    if (!is_past(implied, 1, found.entry)) held_[&implied][found.layer].push_back(found.entry);
    if (implied.is_in_memory && is_routed_expert(name)) as_in_memory_.insert(found.layer);
    if (!implied.shape) found_.unmeasured.push_back(&entry);
    if (!is_stranger && !has_its_shape(entry, implied))
      found_.misshapen.emplace_back(&entry, &implied);
  }

  static bool is_past(const ImpliedTensor& implied, size_t list, uint64_t place) {
    return list < implied.lengths.size() && implied.lengths[list] &&
           place >= *implied.lengths[list];
  }

  void meet_stranger(const Tensors::value_type& entry) {
    const std::string& name = entry.first;
    found_.strangers.push_back(&entry);
    const auto layer = cut_at_layer(name);
    strange_layers_.insert(layer ? layer->number : kAnyNumber);
    if (layer && is_routed_expert(name) && !contains(name, "scale"))
      (cut_at_expert(name) ? unstacked_ : stacked_).insert(layer->number);
  }

  bool has_its_shape(const Tensors::value_type& entry, const ImpliedTensor& implied) const {
    const auto& [name, tensor] = entry;
    if (tensor.is_absent() || fits(tensor.shape(), implied)) return true;
    if (tensor.shape() == Shape{0}) return false;
    // Codes that graftfs cannot read have a shape of their own. bitsandbytes makes them a column.
    if ((leeway_.is_packed || tensor.quantized() != nullptr) &&
        (!is_plain_float(tensor.dtype()) || (tensor.shape().size() == 2 && tensor.shape()[1] == 1)))
      return true;
    return (leeway_.has_own_names || layout_.is(name, Mark::Converted) ||
            is_stacked_experts(layout_, name, tensor)) &&
           fits_in_some_order(tensor.shape(), implied);
  }

  std::vector<uint64_t> layers_of(const ImpliedTensor& implied) {
    if (implied.lengths.empty()) return {0};
    const std::set<uint64_t>& seen = layers_[list_of(implied)];
    if (!implied.lengths.front()) return {seen.begin(), seen.end()};
    std::vector<uint64_t> all(*implied.lengths.front());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  void find_missing(const ImpliedTensor& implied) {
    const uint64_t wanted = implied.lengths.size() > 1 ? implied.lengths[1].value_or(1) : 1;
    auto& layers = held_[&implied];
    for (const uint64_t layer : layers_of(implied)) {
      const auto held = layers.find(layer);
      std::vector<uint64_t> entries = held != layers.end() ? held->second : std::vector<uint64_t>();
      std::ranges::sort(entries);
      entries.erase(std::unique(entries.begin(), entries.end()), entries.end());
      if (entries.size() >= wanted) continue;
      if (const auto is_needed = implied.is_needed(layer);
          is_needed ? !*is_needed : !groups_.contains({implied.group, layer}))
        continue;
      Shortage shortage{&implied, layer, wanted - entries.size()};
      while (shortage.entry < entries.size() && entries[shortage.entry] == shortage.entry)
        ++shortage.entry;
      if (!is_made_up_for(shortage)) found_.missing.push_back(shortage);
    }
  }

  bool is_held(std::string_view name) {
    const Match found = match(name);
    return found.implied != nullptr && held_[found.implied].contains(found.layer);
  }

  // A bias is cut or joined as its weight is, and the table has only the weight's rule.
  Names names_in_memory(const std::string& name) const {
    if (!name.ends_with("bias")) return layout_.names().in_memory(name);
    Names names = layout_.names().in_memory(with_each(name, "bias", "weight"));
    for (std::string& each : names) each = with_each(each, "weight", "bias");
    return names;
  }

  // Whether loaders can do without it, or make it from what the model has.
  bool is_made_up_for(const Shortage& shortage) {
    const ImpliedTensor& implied = *shortage.implied;
    const std::string name = shortage.name();
    const bool is_in_layer = !implied.lengths.empty();
    if (layout_.is(name, Mark::Buffer) || layout_.is(name, Mark::Spare) ||
        (implied.shape && std::ranges::count(*implied.shape, Side(0)) > 0))
      return true;
    if (leeway_.has_own_names) {
      const auto layer = cut_at_layer(name);
      if (strange_layers_.contains(layer ? layer->number : kAnyNumber)) return true;
    }
    const Names in_memory = names_in_memory(name);
    if (is_in_layer && is_routed_expert(in_memory.front()) &&
        ((!implied.is_in_memory && as_in_memory_.contains(shortage.layer)) ||
         (cut_at_expert(name) ? stacked_ : unstacked_).contains(shortage.layer)))
      return true;
    if (in_memory.front() != name && implied.lengths.size() < 2 &&
        std::ranges::all_of(in_memory, [&](const auto& part) { return is_held(part); }))
      return true;
    return !is_in_layer && is_tied(implied);
  }

  bool is_tied(const ImpliedTensor& implied) {
    const Ties ties(tensors_, layout_);
    const auto is_on = [](const Declared& flag) { return *flag.value == true; };
    if (!ties.are_on() && std::ranges::none_of(layout_.declared(Setting::TieFlag), is_on))
      return false;
    return std::ranges::any_of(ties.groups(), [&](const Ties::Group& group) {
      return std::ranges::any_of(group,
                                 [&](auto& name) { return match(name).implied == &implied; });
    });
  }

  void find_unused() {
    const auto add = [&](const Tensors::value_type& entry) {
      const std::string& name = entry.first;
      const auto matches = [&](const Pattern& pattern) { return pattern.matches(name); };
      // GPTQ gives each layer a bias, whether it had one or not.
      if ((name.ends_with(".weight") || (name.ends_with(".bias") && !leeway_.is_packed)) &&
          !is_routed_expert(name) && !layout_.is(name, Mark::Buffer) && !layout_.is_mtp(name) &&
          std::ranges::none_of(inventory_.ignored, matches))
        found_.unused.push_back(&entry);
    };
    for (const Stock::Entry stranger : found_.strangers)
      if (const auto layer = cut_at_layer(stranger->first))
        if (const auto list = layers_.find(std::string(layer->prefix) + ".#");
            list != layers_.end() && list->second.contains(layer->number) && is_sure(list->first))
          add(*stranger);
    for (const ImpliedTensor& implied : inventory_.tensors)
      for (const auto& [layer, entries] : held_[&implied])
        if (implied.is_needed(layer) == false)
          if (const auto entry = tensors_.find(Shortage{&implied, layer}.name());
              entry != tensors_.end())
            add(*entry);
  }

  bool is_sure(std::string_view list) const {
    return std::ranges::any_of(inventory_.tensors, [&](const ImpliedTensor& implied) {
      return list_of(implied) == list && !implied.group.empty() && implied.lengths.front();
    });
  }

  const Tensors& tensors_;
  const ModelLayout& layout_;
  const Inventory& inventory_;
  const Leeway& leeway_;
  std::unordered_map<std::string, std::vector<Spelling>> spellings_;  // By kind of name.
  bool knows_all_spellings_ = false;
  NameKind kind_;  // Kept, so that reading a name allocates nothing.

  // By layer, the places in its inner list.
  std::unordered_map<const ImpliedTensor*, std::map<uint64_t, std::vector<uint64_t>>> held_;
  std::set<std::pair<std::string_view, uint64_t>> groups_;  // Those that a layer has a part of.
  std::map<std::string_view, std::set<uint64_t>> layers_;   // By list.
  // The layers that have strangers, and those whose experts are in another form than is saved.
  std::set<uint64_t> strange_layers_, as_in_memory_, stacked_, unstacked_;
  Stock found_;
};

}  // namespace

std::string Shortage::name() const {
  std::string text = implied->name;
  for (const uint64_t place : {layer, entry})
    if (const size_t at = text.find('#'); at != text.npos)
      text.replace(at, 1, std::to_string(place));
  return text;
}

bool fits(const Shape& shape, const ImpliedTensor& implied) {
  return !implied.shape ||
         std::ranges::equal(shape, *implied.shape, [&](uint64_t found, Side side) {
           // Some families take a size of 0 to mean their default.
           return side ? found == *side || *side == 0 : found > 0 || shape.size() > 1;
         });
}

Stock take_stock(const Tensors& tensors, const ModelLayout& layout, const Inventory& inventory,
                 const Leeway& leeway) {
  return StockTaking(tensors, layout, inventory, leeway).run();
}

}  // namespace graftfs
