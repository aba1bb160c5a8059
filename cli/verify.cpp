#include "fs/batch/verify.h"

#include "cli/commands.h"
#include "fs/batch/manifest.h"
#include "overlay/source/pins.h"

namespace graftfs {
namespace {

Verdict verify_target(const Arguments& arguments) try {
  const OpenTarget target = open_target(arguments, Reads::DataAndPins);
  const Plan& plan = target.plan();
  if (arguments.manifest) check_manifest_path(plan, *arguments.manifest);
  Verdict verdict =
      verify_plan(plan, target.cache(), arguments.threads, arguments.manifest.has_value());
  if (arguments.manifest && verdict.faults.empty())
    write_manifest(plan, verdict.hashes, *arguments.manifest, nullptr, arguments.threads);
  return verdict;
} catch (const PinMismatch& mismatch) {
  Verdict verdict;
  for (const auto& [label, cause] : mismatch.files)
    verdict.faults.push_back({Fault::Kind::Pin, label, {}, cause});
  return verdict;
}

}  // namespace

int run_verify(const Arguments& arguments) {
  const Verdict verdict = verify_target(arguments);
  if (arguments.json)
    write_verdict_json(verdict, print);
  else
    print(verdict_text(verdict, Terminal::of_stdout()));
  return verdict.faults.empty() ? kExitSuccess : kExitFound;
}

}  // namespace graftfs
