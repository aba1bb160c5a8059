#include "overlay/plan/step_flags.h"

#include <re2/re2.h>

#include <algorithm>

namespace graftfs {
namespace {

// Splits SOURCE:0.5 into a source and a scale, unless a path has that whole name.
Node lora_arguments(const StepFlag& step, const Path& folder, Journal& journal) {
  std::string source, scale;
  if (!RE2::FullMatch(step.value, R"((.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))", &source,
                      &scale) ||
      journal.exists(folder / step.value, Journal::Holds::UntilReload))
    return Node::of_text(step.value, step.flag);
  return Node::of_map(
      {{"from", Node::of_text(source, step.flag)}, {"scale", Node::of_text(scale, step.flag)}},
      step.flag);
}

Node flag_step(const StepFlag& step, const std::optional<Node>& imatrix, const Path& folder,
               Journal& journal) {
  const std::string& flag = step.flag;
  if (flag == "--step" && step.value.empty()) fail("--step is empty");
  if (flag == "--step") return Node::parse(step.value, flag);
  const auto text = [&](std::string value) { return Node::of_text(std::move(value), flag); };
  Node arguments = text(flag == "--dequantize" && step.value == "true" ? "bf16" : step.value);
  if (flag == "--lora") arguments = lora_arguments(step, folder, journal);
  if (flag == "--quantize" && imatrix)
    arguments = Node::of_map({{"scheme", arguments}, {"imatrix", *imatrix}}, flag);
  if (flag == "--rename" || flag == "--graft") {
    const size_t equals = step.value.find('=');
    if (equals == std::string::npos) {
      arguments.refuse("expected PATTERN={} but found '{}'",
                       flag == "--graft" ? "SOURCE" : "TEMPLATE", step.value);
    }
    const std::string left = step.value.substr(0, equals), right = step.value.substr(equals + 1);
    arguments = flag == "--graft"
                    ? Node::of_map({{"from", text(right)}, {"tensors", text(left)}}, flag)
                    : Node::of_map({{left, text(right)}}, flag);
  }
  return Node::of_map({{flag.substr(2), arguments}}, flag);
}

constexpr std::string_view kBaseFlag = "--base";

// Removes a flag that is no step, and that a target may have once.
std::optional<StepFlag> take_flag(std::vector<StepFlag>& flags, std::string_view name) {
  const auto found = std::ranges::find(flags, name, &StepFlag::flag);
  if (found == flags.end()) return std::nullopt;
  StepFlag given = *found;
  if (given.value.empty()) fail("{} is empty", name);
  if (std::erase_if(flags, [&](const StepFlag& each) { return each.flag == name; }) > 1)
    fail("{} is given twice for one target", name);
  return given;
}

// `--base` belongs to the source, wherever it is typed. A cast that comes first gives the dtype, so
// that no weight is rounded to the base's on its way.
Node with_base_flag(Node source, std::vector<StepFlag>& flags) {
  const std::optional<StepFlag> base = take_flag(flags, kBaseFlag);
  if (!base) return source;
  source = Node::of_map({{"path", source}, {"base", Node::of_text(base->value, base->flag)}},
                        source.place());
  const auto first =
      std::ranges::find_if(flags, [](const StepFlag& each) { return each.flag != "--imatrix"; });
  if (first != flags.end() && first->flag == "--cast")
    source.add("dtype", Node::of_text(first->value, first->flag));
  return source;
}

// `--imatrix` belongs to every `--quantize`, wherever it is typed.
std::optional<Node> take_imatrix_flag(std::vector<StepFlag>& flags) {
  const std::optional<StepFlag> given = take_flag(flags, "--imatrix");
  if (!given) return std::nullopt;
  if (std::ranges::count(flags, "--quantize", &StepFlag::flag) == 0)
    fail(
        "--imatrix goes with --quantize; in a recipe or a --step, write `imatrix:` beside the "
        "scheme");
  return Node::of_text(given->value, given->flag);
}

Node steps_of_flags(std::vector<StepFlag> flags, const Path& folder, Journal& journal) {
  const std::optional<Node> imatrix = take_imatrix_flag(flags);
  std::vector<Node> steps;
  steps.reserve(flags.size());
  for (const StepFlag& flag : flags) steps.push_back(flag_step(flag, imatrix, folder, journal));
  return Node::of_list(std::move(steps), std::string(kCommandLine));
}

}  // namespace

Node document_of_flags(const Target& target, const std::optional<Node>& merge, Journal& journal) {
  const std::string place(kCommandLine);
  std::vector<StepFlag> flags = target.flags;
  const Node source = with_base_flag(merge.value_or(Node::of_text(target.name, place)), flags);
  Node document = Node::of_map(
      {{"from", source}, {"steps", steps_of_flags(flags, target.working_folder, journal)}}, place);
  if (target.loader) document.add("for", Node::of_text(*target.loader, "--for"));
  if (target.shard_size)
    document.add(
        "output",
        Node::of_map({{"shard_size", Node::of_text(*target.shard_size, "--shard-size")}}, place));
  return document;
}

Node steps_after_recipe(const Target& target, Journal& journal) {
  if (std::ranges::count(target.flags, kBaseFlag, &StepFlag::flag) > 0)
    fail(
        "--base goes with a model, not a recipe; write `from: {{path: SOURCE, base: SOURCE}}` in "
        "the recipe");
  return steps_of_flags(target.flags, target.working_folder, journal);
}

}  // namespace graftfs
