#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "base/fold.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/experts.h"

namespace graftfs {
namespace {

constexpr size_t kMaxGapsShown = 8;

// Returns "model" for "model.layers", and "" for "layers".
std::string_view owner_word(std::string_view path) {
  const size_t dot = path.rfind('.');
  return dot == std::string_view::npos ? "" : leaf_of(path.substr(0, dot));
}

// The numbers that follow one path, such as "model.layers".
struct NumberedList {
  std::set<uint64_t> numbers;
  // Other lists, such as convolutions with activations between them, have gaps by design.
  bool holds_blocks = false;

  uint64_t length() const { return *numbers.rbegin() + 1; }
};

using NumberedLists = std::map<std::string_view, NumberedList>;

struct Numbering {
  NumberedLists layers, experts;
  bool names_mtp = false;
  bool marks_mtp = false;  // A recipe may mark a head that has no such name.
  // The start of the last name, through the numbers that no later name can add to.
  std::string_view counted;

  Numbering(const Tensors& tensors, const ModelLayout& layout) {
    for (const auto& [name, tensor] : tensors) {
      add(name);
      // Experts are skipped for speed, since the other tensors of their layer give the same answer.
      if (is_routed_expert(name)) continue;
      names_mtp = names_mtp || layout.is(name, Mark::InMtp);
      marks_mtp = marks_mtp || layout.is(name, Mark::Mtp);
    }
    std::erase_if(layers, [](const auto& entry) { return !entry.second.holds_blocks; });
  }

  void add(std::string_view name) {
    if (!name.starts_with(counted)) counted = {};
    bool outermost = counted.empty(), is_settled = true;
    for (size_t dot = name.find('.', counted.empty() ? 0 : counted.size() - 1);
         dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
      uint32_t number = 0;
      const char* const stop = name.data() + name.size();
      const auto [end, error] = std::from_chars(name.data() + dot + 1, stop, number);
      if (error != std::errc() || end == stop || *end != '.') continue;
      const std::string_view path = name.substr(0, dot);
      if (leaf_of(path) == "experts") {
        experts[path].numbers.insert(number);
      } else if (outermost &&
                 is_one_of(leaf_of(path), {"layers", "layer", "h", "blocks", "block"})) {
        NumberedList& list = layers[path];
        list.numbers.insert(number);
        list.holds_blocks =
            list.holds_blocks ||
            is_one_of(owner_word(path), {"model", "transformer", "language_model"}) ||
            contains_any(name.substr(dot), {"attn", "ttention", "mixer", "mlp", "ffn"});
        is_settled = list.holds_blocks;
      }
      if (is_settled) counted = name.substr(0, end + 1 - name.data());
      outermost = false;
    }
  }
};

struct DeclaredCount {
  std::string key;
  uint64_t value;
};

std::vector<DeclaredCount> counts_among(const std::vector<Declared>& declared) {
  std::vector<DeclaredCount> counts;
  for (const Declared& each : declared)
    if (each.value->is_number_integer() && *each.value >= 0)
      counts.push_back({each.key, each.value->get<uint64_t>()});
  return counts;
}

// Lists the numbers that the list skips, counting from `first`, as "2, 5-7".
std::string gaps_in(const NumberedList& list, uint64_t first) {
  std::string text;
  size_t shown = 0;
  for (const uint64_t number : list.numbers) {
    if (number > first) {
      if (++shown > kMaxGapsShown) return text + " and more";
      text += (text.empty() ? "" : ", ") + std::to_string(first);
      if (number - 1 > first) text += '-' + std::to_string(number - 1);
    }
    first = number + 1;
  }
  return text;
}

std::string count_mismatch(const DeclaredCount& count, std::string_view path, uint64_t length,
                           std::string_view noun) {
  return fmt::format("config.json has {} = {}, but {} ends after {}", count.key, count.value, path,
                     count_of(length, noun));
}

class NumberingCheck {
 public:
  NumberingCheck(const Tensors& tensors, const ModelLayout& layout, Diagnostics& diagnostics)
      : numbering_(tensors, layout),
        blocks_(expert_blocks(tensors, layout)),
        layout_(layout),
        diagnostics_(diagnostics) {
    for (const DeclaredCount& count : counts_of(Setting::MtpLayers))
      if (count.value > mtp_.value) mtp_ = count;
  }

  void run() {
    check_layers();
    // A conversion for llama.cpp counts the MTP heads that are there.
    if (mtp_.value > 0 && !numbering_.names_mtp && !numbering_.marks_mtp && !mtp_follows_layers_ &&
        layout_.loader() != Loader::LlamaCpp)
      diagnostics_.report(code::kMissingMtp,
                          "config.json has {} = {}, but there are no MTP tensors; graft them, or "
                          "set it to 0 with a config step",
                          mtp_.key, mtp_.value);
    check_experts();
    check_routers();
  }

 private:
  std::vector<DeclaredCount> counts_of(Setting setting) const {
    return counts_among(layout_.innermost(setting));
  }

  bool is_beside(std::string_view path) const {
    return is_beside_language_model(layout_.part_of_stack(path));
  }

  void check_layers() {
    const std::vector<DeclaredCount> usual = counts_of(Setting::Layers),
                                     encoder = counts_of(Setting::EncoderLayers),
                                     decoder = counts_of(Setting::DecoderLayers);
    if (layout_.is_encoder_decoder()) {
      // Without keys for either, only the table knows which of the two the usual key counts.
      const auto& stacks = layout_.family().stacks;
      const bool usual_is_encoders = !decoder.empty() || (!usual.empty() && stacks.size() > 1 &&
                                                          stacks[1].first == usual[0].key);
      if (!encoder.empty() || usual_is_encoders)
        check_layer_count(encoder.empty() ? usual : encoder, "encoder");
      check_layer_count(decoder, "decoder");
    } else if (decoder.empty()) {
      check_layer_count(usual, {});
    }
    for (const auto& [path, list] : numbering_.layers) {
      // Without a count, the view may be meant to hold only later layers.
      const std::string gaps = gaps_in(list, counted_.contains(path) ? 0 : *list.numbers.begin());
      if (!gaps.empty())
        diagnostics_.report(code::kLayerGap,
                            "{} has a gap: layer {} is missing; the layers step drops layers and "
                            "renumbers the rest",
                            path, gaps);
    }
  }

  // A config does not say which list it counts, so any that agrees will do.
  void check_layer_count(const std::vector<DeclaredCount>& counts, std::string_view owner) {
    if (counts.empty() || layout_.has(Trait::CountsOtherwise)) return;
    std::multimap<uint64_t, std::string_view, std::greater<>> by_length;
    for (const auto& [path, list] : numbering_.layers)
      if (owner.empty() ? !is_beside(path) : owner_word(path) == owner)
        by_length.emplace(list.length(), path);
    const uint64_t spare = numbering_.names_mtp ? 0 : mtp_.value;
    for (const auto& [length, path] : by_length) {
      for (const DeclaredCount& count : counts) {
        if (length < count.value || length - count.value > spare) continue;
        mtp_follows_layers_ = length > count.value;
        counted_.insert(path);
        return;
      }
    }
    // If the two longest lists are equally long, there is no telling which one the config counts.
    if (by_length.empty() || by_length.count(by_length.begin()->first) > 1) return;
    const auto& [length, path] = *by_length.begin();
    counted_.insert(path);
    mtp_follows_layers_ = length > counts.front().value;
    diagnostics_.report(code::kLayerCount, "{}; use the layers step, or correct the config",
                        count_mismatch(counts.front(), path, length, "layer"));
  }

  void check_experts() {
    std::vector<DeclaredCount> counts = counts_of(Setting::Experts);
    if (counts.empty()) counts = counts_among(declared_experts(layout_));
    if (layout_.has(Trait::StoresMoreExperts)) counts.clear();
    std::vector<FoldItem> gapped, miscounted;
    const auto compare = [&](std::string_view path, uint64_t length) {
      if (!counts.empty() && !is_beside(path) &&
          std::ranges::find(counts, length, &DeclaredCount::value) == counts.end())
        miscounted.push_back({path, std::to_string(length)});
    };
    for (const auto& [path, list] : numbering_.experts) {
      if (std::string gaps = gaps_in(list, 0); !gaps.empty())
        gapped.push_back({path, std::move(gaps)});
      compare(path, list.length());
    }
    // A stack without a router may hold something else, such as shared experts.
    for (const auto& [module, block] : blocks_)
      if (numbering_.experts.empty() && !block.routers.empty()) compare(module, block.count);
    for (const Fold& fold : fold_names(gapped))
      diagnostics_.report(code::kExpertGap,
                          "{} has a gap: expert {} is missing; renumber them with `rename`",
                          fold.text, gapped[fold.members.front()].kind);
    for (const Fold& fold : fold_names(miscounted)) {
      const uint64_t length = std::stoull(miscounted[fold.members.front()].kind);
      diagnostics_.add(
          {code::kExpertCount, count_mismatch(counts.front(), fold.text, length, "expert")});
    }
  }

  void check_routers() {
    // In a family that the table lacks, a router may have further outputs.
    if (layout_.is_guessed()) return;
    for (const auto& [module, block] : blocks_) {
      for (const auto* router : block.routers) {
        const auto& [name, weight] = *router;
        if (weight.is_absent() || weight.shape().size() != 2 || weight.shape()[0] == block.count ||
            layout_.is(name, Mark::ByExpertAndMore) || layout_.is(name, Mark::ByExpertColumns))
          continue;
        diagnostics_.report(
            code::kRouterSize,
            "{} routes to {}, but {} has {}; the experts step prunes both, and the config", name,
            count_of(weight.shape()[0], "expert"), module, block.count);
        return;
      }
    }
  }

  Numbering numbering_;
  const std::map<std::string_view, ExpertBlock> blocks_;
  const ModelLayout& layout_;
  Diagnostics& diagnostics_;
  DeclaredCount mtp_{};
  bool mtp_follows_layers_ = false;  // Whether MTP layers are numbered past the count.
  std::set<std::string_view> counted_;
};

}  // namespace

void check_numbering(const Tensors& tensors, const ModelLayout& layout, Diagnostics& diagnostics) {
  NumberingCheck(tensors, layout, diagnostics).run();
}

}  // namespace graftfs
