#include <algorithm>
#include <cmath>
#include <map>

#include "base/fold.h"
#include "base/text.h"
#include "overlay/model/quant/format.h"
#include "overlay/report/differences.h"
#include "overlay/report/table.h"

namespace graftfs {
namespace {

constexpr size_t kLongestSetting = 100;

using FoldFunction = std::vector<Fold> (*)(const std::vector<FoldItem>&);

std::string type_text(const Tensor& tensor) {
  if (tensor.quantized() != nullptr) return tensor.quantized()->format->name;
  return std::string(dtype_name(tensor.dtype()));
}

std::string change_text(const TensorPair& pair) {
  std::string before, after;
  const auto tell = [&](const std::string& one, const std::string& other) {
    if (one == other) return;
    before += (before.empty() ? "" : " ") + one;
    after += (after.empty() ? "" : " ") + other;
  };
  tell(type_text(pair.before), type_text(pair.after));
  tell(shape_text(pair.before.shape()), shape_text(pair.after.shape()));
  if (!before.empty()) return before + " -> " + after;
  return storage_form(pair.before) == storage_form(pair.after) ? "values" : "scales";
}

std::string diff_heading(std::string_view title, const Terminal& terminal) {
  return terminal.paint(Colour::Bold, title) + '\n';
}

std::string one_sided_text(std::string_view title, const std::vector<NamedTensor>& tensors,
                           Colour colour, FoldFunction rows_of, const Terminal& terminal) {
  if (tensors.empty()) return {};
  std::vector<FoldItem> items;
  items.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors)
    items.push_back({name, type_text(tensor) + shape_text(tensor.shape())});
  Table table({{"", Column::Kind::Text, colour}, {""}, {""}});
  for (const Fold& row : rows_of(items)) {
    const Tensor& tensor = tensors[row.members.front()].tensor;
    table.add({row.text, type_text(tensor), shape_text(tensor.shape())});
  }
  return diff_heading(title, terminal) + table.render(terminal, 2) + '\n';
}

std::string renamed_text(const std::vector<Renaming>& renamed, FoldFunction rows_of,
                         const Terminal& terminal) {
  if (renamed.empty()) return {};
  std::vector<FoldItem> items;
  items.reserve(renamed.size());
  for (const Renaming& renaming : renamed) {
    items.push_back({renaming.from, renaming.to});
    std::erase_if(items.back().kind, [](char letter) { return letter >= '0' && letter <= '9'; });
  }
  std::vector<std::pair<std::string, std::string>> rows;
  for (const Fold& row : rows_of(items)) {
    std::vector<FoldItem> targets;
    targets.reserve(row.members.size());
    for (const size_t member : row.members) targets.push_back({renamed[member].to});
    // Two folds are one row only if their members pair off in order.
    const std::vector<Fold> folded = fold_names(targets);
    if (folded.size() == 1 && std::ranges::is_sorted(folded.front().members)) {
      rows.emplace_back(row.text, folded.front().text);
      continue;
    }
    for (const size_t member : row.members)
      rows.emplace_back(renamed[member].from, renamed[member].to);
  }
  Table table({{""}, {""}});
  for (const auto& [from, to] : rows) table.add({"  " + from, "-> " + to});
  if (table.fits(terminal))
    return diff_heading("Renamed", terminal) + table.render(terminal) + '\n';
  std::string text = diff_heading("Renamed", terminal);
  for (const auto& [from, to] : rows)
    text += fmt::format("     {}\n  -> {}\n", terminal.paint(Colour::Dim, from), printable(to));
  return text + '\n';
}

// Keeps the worst figures of several tensors. A figure that is undefined for one stays undefined.
struct WorstFigures {
  double max_error = 0, relative_rms = 0, cosine = 1;

  void add(const ValueSums& sums) {
    const auto take = [](double& worst, double figure, double sign) {
      if (std::isnan(figure) || figure * sign > worst * sign) worst = figure;
    };
    take(max_error, sums.max_error(), 1);
    take(relative_rms, sums.relative_rms(), 1);
    take(cosine, sums.cosine(), -1);
  }

  std::vector<std::string> cells() const {
    return {std::isnan(max_error) ? "-" : fmt::format("{:.3g}", max_error),
            std::isnan(relative_rms) ? "-" : fmt::format("{:.3g}", relative_rms),
            std::isnan(cosine) ? "-" : fmt::format("{:.6f}", cosine)};
  }
};

// Null unless every changed tensor was compared.
std::optional<ValueSums> total_values(const ViewDiff& diff) {
  std::optional<ValueSums> total;
  for (const std::optional<ValueSums>& sums : diff.values) {
    if (!sums) return std::nullopt;
    (total ? *total : total.emplace()).add(*sums);
  }
  return total;
}

struct Omission {
  uint64_t ValueTotal::*count;
  const char *key, *words;
};

constexpr Omission kOmissions[] = {{&ValueTotal::undecoded, "undecoded", "not decoded"},
                                   {&ValueTotal::reshaped, "reshaped", "of another shape"},
                                   {&ValueTotal::not_finite, "not_finite", "with NaN or infinity"},
                                   {&ValueTotal::added, "added", "added"},
                                   {&ValueTotal::removed, "removed", "removed"}};

std::string total_text(const ValueTotal& total, const Terminal& terminal) {
  WorstFigures worst;
  worst.add(total.sums);
  const std::vector<std::string> cells = worst.cells();
  const std::string figures =
      fmt::format("max error {}, relative RMS {}, cosine {}", cells[0], cells[1], cells[2]);
  if (total.left_out() == 0)
    return total.measured > 0 ? terminal.wrap("", "All changes: " + figures) : "";
  std::string reasons;
  for (const auto& [count, key, words] : kOmissions)
    if (total.*count > 0)
      reasons += fmt::format("{}{} {}", reasons.empty() ? "" : ", ", total.*count, words);
  std::string text = terminal.wrap("", "Not measured: " + reasons);
  if (total.measured > 0)
    text += terminal.wrap(
        "", fmt::format("Only {} of {}: {}", total.measured,
                        count_of(total.measured + total.left_out(), "change"), figures));
  return text;
}

// Each kind of change gets its own table, which leaves the width to names and figures.
std::string changed_text(const ViewDiff& diff, FoldFunction rows_of, const Terminal& terminal) {
  std::vector<FoldItem> items;
  items.reserve(diff.changed.size());
  for (size_t i = 0; i < diff.changed.size(); ++i)
    items.push_back(
        {diff.changed[i].name, change_text(diff.changed[i]) +
                                   (diff.is_measured && !diff.values[i] ? " (not measured)" : "")});
  std::map<std::string_view, std::vector<Fold>> by_change;
  std::vector<Fold> all_rows = rows_of(items);
  if (diff.is_sorted_by_change)
    std::ranges::sort(all_rows, {}, [](const Fold& row) { return std::ranges::min(row.members); });
  for (Fold& row : all_rows) by_change[items[row.members.front()].kind].push_back(std::move(row));

  std::string text;
  for (const auto& [change, rows] : by_change) {
    const size_t first = rows.front().members.front();
    const bool measured = diff.is_measured && diff.values[first].has_value();
    std::vector<Column> columns{{"", Column::Kind::Text, Colour::Yellow}};
    if (measured)
      for (const char* heading : {"max error", "rel. RMS", "cosine"})
        columns.push_back({heading, Column::Kind::Number});
    Table table(std::move(columns));
    for (const Fold& row : rows) {
      std::vector<std::string> cells;
      if (measured) {
        WorstFigures worst;
        for (const size_t member : row.members)
          worst.add(diff.values[member].value_or(ValueSums{}));
        cells = worst.cells();
      }
      cells.insert(cells.begin(), row.text);
      table.add(std::move(cells));
    }
    text += diff_heading(fmt::format("Changed: {}", change), terminal);
    text += table.render(terminal, 2) + '\n';
  }
  return text;
}

std::string setting_text(const Json& value) {
  // Strings hold no raw line breaks, so every one here is layout.
  const std::string indented = dump_json(value);
  std::string line;
  bool in_margin = false;
  for (const char character : indented) {
    if (character == '\n' && line.ends_with(',')) line += ' ';
    in_margin = character == '\n' || (in_margin && character == ' ');
    if (!in_margin) line += character;
  }
  return elide(printable(line), kLongestSetting);
}

std::string config_text(const std::vector<ConfigChange>& changes, const Terminal& terminal) {
  std::string text;
  for (auto change = changes.begin(); change != changes.end();) {
    const std::string& file = change->file;
    Table table({{""}, {"", Column::Kind::Elastic}});
    for (; change != changes.end() && change->file == file; ++change) {
      if (change->before && change->after)
        table.add({"~ " + change->key,
                   setting_text(*change->before) + " -> " + setting_text(*change->after)},
                  Colour::Yellow);
      else if (change->after)
        table.add({"+ " + change->key, setting_text(*change->after)}, Colour::Green);
      else if (change->before)
        table.add({"- " + change->key, setting_text(*change->before)}, Colour::Red);
    }
    text += diff_heading(file, terminal) + table.render(terminal, 2) + '\n';
  }
  return text;
}

std::string files_text(const std::vector<FileChange>& changes, const Terminal& terminal) {
  if (changes.empty()) return {};
  Table table({{"", Column::Kind::Text, Colour::Yellow}, {""}});
  for (const auto& [name, change] : changes) table.add({name, std::string(change)});
  return diff_heading("Other files", terminal) + table.render(terminal, 2) + '\n';
}

std::string diff_summary(const ViewDiff& diff, const Terminal& terminal) {
  if (diff.same())
    return fmt::format("No differences in {} or the config\n", count_of(diff.unchanged, "tensor"));
  std::string counts;
  for (const auto& [count, verb] : {std::pair{diff.added.size(), "added"},
                                    {diff.removed.size(), "removed"},
                                    {diff.renamed.size(), "renamed"},
                                    {diff.changed.size(), "changed"},
                                    {diff.unchanged, "unchanged"}}) {
    if (count == 0) continue;
    const std::string tensors = count_of(count, "tensor");
    counts += counts.empty() ? tensors : ", " + tensors.substr(0, tensors.find(' '));
    counts.append(" ").append(verb);
  }
  if (!diff.config.empty())
    counts +=
        (counts.empty() ? "" : "; ") + count_of(diff.config.size(), "config key") + " changed";
  if (!diff.files.empty())
    counts += (counts.empty() ? "" : "; ") + count_of(diff.files.size(), "other file") + " changed";
  std::string text = counts.empty() ? "" : terminal.wrap("", counts);
  if (diff.in_common_terms)
    text += terminal.wrap("",
                          "Only one is GGUF, so the names are those of the other, and the "
                          "tokenizers were not compared");
  if (diff.is_measured) text += total_text(ValueTotal(diff), terminal);
  return text;
}

Survival total_survival(const ViewDiff& diff) {
  Survival total;
  for (const auto& entry : diff.survivals) total.add(entry.second);
  return total;
}

std::string survival_text(const ViewDiff& diff, const Terminal& terminal) {
  const Survival total = total_survival(diff);
  if (total.tensors == 0) return {};
  const auto least = std::ranges::min_element(
      diff.survivals, {}, [](const auto& entry) { return entry.second.share(); });
  const auto percent = [](double share) { return std::lround(100 * share); };
  return terminal.wrap(
      "", fmt::format("Of the change to {}, {}% survives the rounding, which adds noise of {:.2f} "
                      "times its size. The least is {}%, in {}",
                      count_of(total.tensors, "weight"), percent(total.share()), total.noise(),
                      percent(least->second.share()), printable(least->first)));
}

Json survival_json(const ViewDiff& diff) {
  const Survival total = total_survival(diff);
  if (total.tensors == 0) return nullptr;
  Json tensors = Json::array();
  for (const auto& [name, own] : diff.survivals)
    tensors.push_back({{"name", name}, {"share", own.share()}, {"noise", own.noise()}});
  return {{"share", total.share()}, {"noise", total.noise()}, {"tensors", std::move(tensors)}};
}

Json tensor_json(const Tensor& tensor) {
  return {{"dtype", dtype_name(tensor.dtype())},
          {"shape", tensor.shape()},
          {"scheme", tensor.quantized() != nullptr ? Json(type_text(tensor)) : Json()}};
}

// A NaN is written as null.
Json values_json(const std::optional<ValueSums>& sums) {
  if (!sums) return nullptr;
  return {{"max_error", sums->max_error()},
          {"relative_rms", sums->relative_rms()},
          {"cosine", sums->cosine()}};
}

Json total_json(const ValueTotal& total) {
  Json left_out = Json::object();
  for (const auto& [count, key, words] : kOmissions) left_out[key] = total.*count;
  return {{"tensors", total.measured},
          {"values", total.measured > 0 ? values_json(total.sums) : Json()},
          {"left_out", left_out}};
}

void put_view_diff(JsonWriter& writer, const ViewDiff& diff) {
  writer.put("a", diff.before != nullptr ? Json(diff.before->name) : Json());
  writer.put("b", diff.after != nullptr ? Json(diff.after->name) : Json());
  for (const auto& [key, tensors] : {std::pair{"added", &diff.added}, {"removed", &diff.removed}}) {
    writer.open_list(key);
    for (const auto& [name, tensor] : *tensors) {
      Json row = {{"name", name}};
      row.update(tensor_json(tensor));
      writer.append(row);
    }
    writer.close();
  }
  writer.open_list("renamed");
  for (const auto& [from, to] : diff.renamed) writer.append({{"a", from}, {"b", to}});
  writer.close();
  writer.open_list("changed");
  for (size_t i = 0; i < diff.changed.size(); ++i) {
    const TensorPair& pair = diff.changed[i];
    writer.append({{"name", pair.name},
                   {"a", tensor_json(pair.before)},
                   {"b", tensor_json(pair.after)},
                   {"values", diff.values.empty() ? Json() : values_json(diff.values[i])}});
  }
  writer.close();
  writer.put("unchanged", diff.unchanged);
  writer.put("across_formats", diff.in_common_terms != nullptr);
  writer.put("values", values_json(total_values(diff)));
  writer.put("measured", diff.is_measured ? total_json(ValueTotal(diff)) : Json());
  writer.put("survival", survival_json(diff));
  writer.open_list("config");
  for (const ConfigChange& change : diff.config) {
    Json row = {{"file", change.file}, {"key", change.key}};
    if (change.before) row["a"] = *change.before;
    if (change.after) row["b"] = *change.after;
    writer.put_document({}, row);
  }
  writer.close();
  writer.open_list("files");
  for (const auto& [name, change] : diff.files) writer.append({{"name", name}, {"change", change}});
  writer.close();
}

}  // namespace

std::string diff_text(const std::vector<ViewDiff>& diffs, bool fold, const Terminal& terminal) {
  const FoldFunction rows_of = fold ? fold_names : unfolded_names;
  std::string text;
  for (const ViewDiff& diff : diffs) {
    if (!text.empty()) text += '\n';
    if (diff.before == nullptr)
      text += diff_heading("View " + diff.after->name + ", only in the second target", terminal);
    else if (diff.after == nullptr)
      text += diff_heading("View " + diff.before->name + ", only in the first target", terminal);
    else if (diffs.size() > 1)
      text += diff_heading("View " + diff.before->name, terminal);
    text += one_sided_text("Added", diff.added, Colour::Green, rows_of, terminal);
    text += one_sided_text("Removed", diff.removed, Colour::Red, rows_of, terminal);
    text += renamed_text(diff.renamed, rows_of, terminal);
    text += changed_text(diff, rows_of, terminal);
    text += config_text(diff.config, terminal);
    text += files_text(diff.files, terminal);
    text += diff_summary(diff, terminal) + survival_text(diff, terminal);
  }
  return text;
}

void write_diff_json(const std::vector<ViewDiff>& diffs, const TextSink& sink) {
  JsonWriter writer(sink);
  writer.put("same", std::ranges::all_of(diffs, &ViewDiff::same));
  writer.open_list("views");
  for (const ViewDiff& diff : diffs) {
    writer.open_object();
    put_view_diff(writer, diff);
    writer.close();
  }
  writer.finish();
}

}  // namespace graftfs
