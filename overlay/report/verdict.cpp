#include "overlay/report/verdict.h"

#include <array>

#include "base/text.h"

namespace graftfs {
namespace {

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

std::string verdict_text(const Verdict& verdict, const Terminal& terminal) {
  std::string text;
  const std::string* file = nullptr;
  for (const Fault& fault : verdict.faults) {
    if (!fault.file.empty() && (file == nullptr || *file != fault.file))
      text += terminal.paint(Colour::Bold, fault.file) + '\n';
    file = &fault.file;
    const bool needs_name = !fault.tensor.empty() && !fault.message.starts_with(fault.tensor);
    text += terminal.wrap("  - ", needs_name ? fault.tensor + ": " + fault.message : fault.message);
  }
  const std::string extent =
      fmt::format("{} in {}, {}", count_of(verdict.tensors, "tensor"),
                  count_of(verdict.files, "file"), human_size(verdict.bytes));
  if (verdict.faults.empty()) return terminal.wrap("No faults: ", extent, Colour::Green);
  return text + '\n' +
         terminal.wrap(count_of(verdict.faults.size(), "fault") + ": ",
                       verdict.faults.front().kind == Fault::Kind::Pin
                           ? "the sources are not the pinned ones, so nothing else was checked"
                           : "checked " + extent,
                       Colour::Red);
}

void write_verdict_json(const Verdict& verdict, const TextSink& sink) {
  constexpr std::array kKinds{"pin", "value", "read", "cache"};
  JsonWriter writer(sink);
  writer.put("ok", verdict.faults.empty());
  writer.put("files", verdict.files);
  writer.put("tensors", verdict.tensors);
  writer.put("bytes", verdict.bytes);
  writer.open_list("faults");
  for (const Fault& fault : verdict.faults)
    writer.append({{"kind", kKinds.at(static_cast<size_t>(fault.kind))},
                   {"file", text_or_null(fault.file)},
                   {"tensor", text_or_null(fault.tensor)},
                   {"message", fault.message}});
  writer.finish();
}

}  // namespace graftfs
