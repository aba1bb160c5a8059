#include "overlay/report/plan_report.h"

#include <array>
#include <map>

#include "base/fold.h"
#include "base/text.h"
#include "overlay/report/table.h"

namespace graftfs {
namespace {

enum class Serving : uint8_t { Whole, Ranges, Computed, Generated };

Serving serving_of(const ViewFile& file) {
  if (file.computed()) return Serving::Computed;
  if (file.whole_source() != nullptr) return Serving::Whole;
  return file.tensors.empty() ? Serving::Generated : Serving::Ranges;
}

std::string serving_name(const ViewFile& file) {
  constexpr std::array kNames{"whole", "ranges", "computed", "generated"};
  return kNames.at(static_cast<size_t>(serving_of(file)));
}

std::string serving_words(const ViewFile& file) {
  constexpr std::array kWords{"source file", "source ranges", "computed", "generated"};
  return kWords.at(static_cast<size_t>(serving_of(file)));
}

// The first three fields add up to the size of the files.
struct ByteTotals {
  uint64_t in_place = 0, computed = 0, generated = 0, download = 0;
};

ByteTotals byte_totals(const std::vector<ViewFilePtr>& files) {
  ByteTotals totals;
  for (const ViewFilePtr& file : files) {
    const Serving serving = serving_of(*file);
    uint64_t stored = serving == Serving::Whole ? file->size : 0;
    if (serving != Serving::Whole)
      for (const PlacedTensor& entry : file->tensors) stored += entry.end() - entry.offset;
    const uint64_t computed = file->computed() ? stored - file->copied_bytes : 0;
    totals.generated += file->size - stored;
    totals.computed += computed;
    totals.in_place += stored - computed;
  }
  for (const SourceUse& use : source_uses(files))
    totals.download += use.file->missing_bytes(use.ranges);
  return totals;
}

Json totals_json(const ByteTotals& totals) {
  return {{"in_place", totals.in_place},
          {"computed", totals.computed},
          {"generated", totals.generated},
          {"download", totals.download}};
}

std::string totals_text(const ByteTotals& totals, const Terminal& terminal) {
  Table table({{""}, {"", Column::Kind::Number}, {"", Column::Kind::Text, Colour::Dim}});
  table.add({"served in place", human_size(totals.in_place), "straight from the sources"});
  table.add({"computed", human_size(totals.computed), "on first read, then kept in the cache"});
  table.add({"generated", human_size(totals.generated), "headers, indexes and edited files"});
  table.add({"to download", human_size(totals.download), "from the Hub"});
  return table.render(terminal, 2);
}

std::string plan_section(std::string_view title, const std::string& body, const Terminal& terminal,
                         Colour colour = Colour::Bold) {
  return body.empty() ? body : '\n' + terminal.paint(colour, title) + '\n' + body;
}

std::string step_counts(const StepReport& step) {
  std::string text;
  for (const auto& [count, verb] :
       {std::pair{step.added, "added"}, {step.removed, "removed"}, {step.changed, "changed"}}) {
    if (count > 0)
      text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count_of(count, "tensor"), verb);
  }
  return text.empty() ? "no tensor changed" : text;
}

// Returns a step's notes, without repeats and without the ones that list tensors.
std::vector<std::string> notes_of(const StepReport& step) {
  std::vector<std::string> texts;
  for (const Diagnostic& note : step.notes)
    if (note.tensors.empty() && (texts.empty() || texts.back() != note.text))
      texts.push_back(note.text);
  return texts;
}

// A kind of note that lists tensors, with its words in text and its key in JSON.
struct NotedTensors {
  Code code;
  std::string_view words, key;
};

constexpr std::array<NotedTensors, 2> kNotedTensors{{
    {code::kLeftAlone, "left alone", "left_alone"},
    {code::kNoImatrixEntry, "without an entry in the imatrix", "no_imatrix_entry"},
}};

std::string noted_text(const StepReport& step, const NotedTensors& kind, const Terminal& terminal) {
  std::map<std::string_view, std::vector<FoldItem>> by_reason;
  for (const Diagnostic& note : step.notes)
    if (note.code == kind.code)
      for (const std::string& tensor : note.tensors) by_reason[note.text].push_back({tensor});
  std::string text;
  for (const auto& [reason, names] : by_reason) {
    text += terminal.wrap(
        "     ", fmt::format("{} {}: {}", count_of(names.size(), "tensor"), kind.words, reason));
    for (const Fold& fold : fold_names(names))
      text += "       " + terminal.paint(Colour::Dim, fold.text) + '\n';
  }
  return text;
}

std::string steps_text(const View& view, const Terminal& terminal) {
  std::string text;
  for (size_t i = 0; i < view.steps.size(); ++i) {
    const StepReport& step = view.steps[i];
    text += terminal.wrap(fmt::format("{:3}. {}: ", i + 1, step.step),
                          fmt::format("{} ({})", step_counts(step), step.place), Colour::Bold);
    for (const std::string& note : notes_of(step)) text += terminal.wrap("     ", note);
    for (const NotedTensors& kind : kNotedTensors) text += noted_text(step, kind, terminal);
  }
  return text;
}

std::string files_text(const View& view, const Terminal& terminal) {
  std::vector<FoldItem> items;
  items.reserve(view.files.size());
  for (const ViewFilePtr& file : view.files) items.push_back({file->path, serving_name(*file)});
  Table table({{""}, {"", Column::Kind::Number}, {""}, {"", Column::Kind::Number}});
  for (const Fold& fold : fold_names(items)) {
    uint64_t bytes = 0, tensors = 0;
    for (const size_t member : fold.members) {
      bytes += view.files[member]->size;
      tensors += view.files[member]->tensors.size();
    }
    table.add({fold.text, human_size(bytes), serving_words(*view.files[fold.members.front()]),
               tensors > 0 ? count_of(tensors, "tensor") : ""});
  }
  return table.render(terminal, 2);
}

std::string hidden_text(const View& view) {
  std::vector<FoldItem> items;
  items.reserve(view.hidden.size());
  for (const std::string& name : view.hidden) items.push_back({name});
  std::string text;
  for (const Fold& fold : fold_names(items)) text += "  " + printable(fold.text) + '\n';
  return text;
}

std::string bullet_list(const std::vector<std::string>& lines, const Terminal& terminal) {
  std::string text;
  for (const std::string& line : lines) text += terminal.wrap("  - ", line);
  return text;
}

void put_diagnostics(JsonWriter& writer, const Diagnostics& diagnostics) {
  writer.open_list("diagnostics");
  for (const Diagnostic& each : diagnostics.all) {
    Json loaders = Json::array();
    for (const Loader loader : each.loaders) loaders.push_back(names_of(loader).in_recipe);
    writer.append({{"code", each.code.name},
                   {"severity", each.is_note() ? "note" : "warning"},
                   {"message", each.message()},
                   {"fails_strict", each.code.severity == Severity::Warning},
                   {"loaders", loaders}});
  }
  writer.close();
}

void put_step(JsonWriter& writer, const StepReport& step) {
  writer.open_object();
  writer.put("step", step.step);
  writer.put("place", step.place);
  writer.put("added", step.added);
  writer.put("removed", step.removed);
  writer.put("changed", step.changed);
  writer.put("notes", notes_of(step));
  for (const NotedTensors& kind : kNotedTensors) {
    writer.open_list(kind.key);
    for (const Diagnostic& note : step.notes)
      if (note.code == kind.code)
        for (const std::string& tensor : note.tensors)
          writer.append({{"tensor", tensor}, {"reason", note.text}});
    writer.close();
  }
  writer.close();
}

}  // namespace

std::string plan_text(const View& view, const Terminal& terminal) {
  const std::string from = view.source.empty() ? "without a source" : "from " + view.source;
  const std::string title =
      (view.name == "." ? "View" : "View " + view.name) +
      (view.output.folder && !view.folder.empty() ? " in " + view.folder : "");
  return terminal.paint(Colour::Bold, title) + ' ' + printable(from) + '\n' +
         plan_section("Steps", steps_text(view, terminal), terminal) +
         plan_section("Files", files_text(view, terminal), terminal) +
         plan_section("Hidden, since they belong to the source's weights and not the view's",
                      hidden_text(view), terminal) +
         plan_section("Bytes", totals_text(byte_totals(view.files), terminal), terminal) +
         plan_section("Notes", bullet_list(view.notes(), terminal), terminal) +
         plan_section("Warnings", bullet_list(view.warnings(), terminal), terminal, Colour::Yellow);
}

std::string plan_text(const Plan& plan, const Terminal& terminal) {
  std::string text;
  for (const View& view : plan.views)
    text += (text.empty() ? "" : "\n") + plan_text(view, terminal);
  if (plan.views.size() > 1)
    text +=
        plan_section("All views", totals_text(byte_totals(all_files(plan)), terminal), terminal);
  return text;
}

void write_plan_json(const Plan& plan, const TextSink& sink) {
  JsonWriter writer(sink);
  writer.open_list("views");
  for (const View& view : plan.views) {
    writer.open_object();
    writer.put("name", view.name);
    writer.put("folder", view.folder);
    writer.put("source", view.source.empty() ? Json() : Json(view.source));
    writer.open_list("steps");
    for (const StepReport& step : view.steps) put_step(writer, step);
    writer.close();
    writer.open_list("files");
    for (const ViewFilePtr& file : view.files)
      writer.append({{"path", file->path},
                     {"size", file->size},
                     {"served", serving_name(*file)},
                     {"tensors", file->tensors.size()}});
    writer.close();
    writer.put("hidden", view.hidden);
    writer.put("bytes", totals_json(byte_totals(view.files)));
    writer.put("notes", view.notes());
    writer.put("warnings", view.warnings());
    put_diagnostics(writer, view.diagnostics);
    writer.close();
  }
  writer.close();
  writer.put("bytes", totals_json(byte_totals(all_files(plan))));
  writer.finish();
}

}  // namespace graftfs
