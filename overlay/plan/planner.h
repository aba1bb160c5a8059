#pragma once

#include <map>

#include "overlay/format/format.h"
#include "overlay/mergekit/token_rows.h"
#include "overlay/plan/plan.h"

namespace graftfs {

// Runs the steps of a recipe's views, each view once, in the order that they need each other.
class Planner {
 public:
  // The planner adds the mergekit configs that it reads to `basis`.
  Planner(PlanBasis& basis, Sources& sources);

  const ViewRecipe& find_view(const Node& where, std::string_view name) const;

  // Returns the view with its checkpoint and reports, but without files. It also gets the warnings
  // of the views that it is built on, unless those are `shown` themselves.
  View take(const ViewRecipe& recipe, const std::vector<const ViewRecipe*>& shown);

  // Whether building a view may change the identity of files that an earlier view has.
  bool may_pin() const { return may_pin_; }

  // Once every view is built, throws for a name of --set that none of them used.
  void check_settings() const;

 private:
  class Context;

  // Returns the view that others are built on, which lacks the flags after the recipe.
  const View& build(const ViewRecipe& recipe);
  View make_view(const ViewRecipe& recipe);
  void refuse_if_misordered(const ViewRecipe& recipe, const StepCall& failed);
  Checkpoint load(const Node& source, const LoadRequest& request, const Context& context);
  Checkpoint load_with_base(const Node& source, const LoadRequest& request, Context context);
  // Unless it `is_bare`, a training checkpoint is made a model as far as its own config allows.
  Checkpoint load_alone(const Node& source, const LoadRequest& request, const Context& context,
                        bool is_bare);
  std::optional<Path> find_merge_file(const Node& source, const Context& context) const;
  Checkpoint load_merge_file(const Node& source, const Path& path, Context context);
  Checkpoint load_thin(const Node& source, const Path& record, const Context& context);
  // `config` is a mergekit config or a mean.
  Checkpoint merge(const Node& config, Context context);
  void run_step(const StepCall& call, Context context);
  void fit_to_container(const Context& context);
  // Lets the dialect act on a view whose steps have all run.
  void end_steps(Context context);

  PlanBasis& basis_;
  const Recipe& recipe_;
  Sources& sources_;
  CheckpointReader reader_;
  std::set<std::string> mentioned_;  // The views that others may be built on.
  bool may_pin_ = false, has_imatrix_ = false;
  std::map<std::string, View> built_;
  std::map<Path, Checkpoint> thin_models_;  // By their records.
  std::vector<std::string> building_;
  size_t merges_under_way_ = 0;
  Expander expander_;
  MergePool merge_pool_;
};

}  // namespace graftfs
