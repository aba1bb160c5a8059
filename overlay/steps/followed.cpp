#include "overlay/steps/followed.h"

#include "base/text.h"
#include "overlay/dialect/ancestry.h"
#include "overlay/steps/lora.h"

namespace graftfs {
namespace {

// The weights that a step changes lose their entries, unless it is listed here.
Ancestry::Effect effect_of_step(std::string_view step) {
  if (is_one_of(step,
                {"concat", "copy", "experts", "layers", "rename", "split", "stack", "unstack"}))
    return Ancestry::Effect::Moves;
  if (is_one_of(step, {"add", "blend", "cast", "config", "dequantize", "expect", "files", "lora",
                       "quantize", "repack", "resize", "scale", "zero"}))
    return Ancestry::Effect::Values;
  return Ancestry::Effect::Other;
}

// For a step that only moves tensors, and has made its report already.
class RepeatContext final : public StepContext {
  [[noreturn]] static void refuse() { fail("a step that is repeated cannot read files"); }

  Checkpoint load(const Node& /*source*/, const LoadRequest& /*request*/) override { refuse(); }
  Path resolve_path(const Node& /*where*/, std::string_view /*path*/) override { refuse(); }
  bool exists(const Path& /*path*/) override { refuse(); }
  std::string read_input(const Node& /*where*/, const Path& /*path*/) override { refuse(); }
};

}  // namespace

Checkpoint apply_followed(const Step& step, Checkpoint model, const Node& arguments,
                          StepContext& context) {
  const Ancestry::Effect effect = effect_of_step(step.name);
  // The step would merge the model's own adapter too, but that is a change of values.
  if (effect != Ancestry::Effect::Values) {
    Ancestry merge{model, "lora", Ancestry::Effect::Values};
    merge_loaded_adapter(model, context);
    if (model.adapters.merged_unasked != merge.before.adapters.merged_unasked)
      model.ancestry = std::make_shared<const Ancestry>(std::move(merge));
  }
  Ancestry record{model, step.name, effect};
  if (effect == Ancestry::Effect::Moves)
    record.repeat = [&step, arguments, optional = context.optional](Checkpoint stand_in) {
      RepeatContext quiet;
      quiet.optional = optional;
      return step.change(std::move(stand_in), arguments, quiet).tensors;
    };
  model = step.apply(std::move(model), arguments, context);
  model.ancestry = std::make_shared<const Ancestry>(std::move(record));
  return model;
}

}  // namespace graftfs
