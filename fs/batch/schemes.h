#pragma once

#include "fs/target/open_target.h"
#include "overlay/report/scheme_survey.h"

namespace graftfs {

// Plans the target with each scheme as its last step, in place of a `quantize` that it ends with.
SchemeSurvey survey_schemes(Target target, const std::shared_ptr<Cache>& cache,
                            const OpenOptions& options);

}  // namespace graftfs
