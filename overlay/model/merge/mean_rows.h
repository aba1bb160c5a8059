#pragma once

#include "overlay/model/merge/operands.h"

namespace graftfs {

// `count` rows, each the mean of the rows of `table`.
DataPtr mean_rows(Dtype dtype, const DataPtr& table, uint64_t row_bytes, uint64_t count,
                  ReductionPool& pool);

}  // namespace graftfs
