#pragma once

// Compares the contents of tensors, in parallel and within a fixed memory budget.

#include <optional>
#include <string>
#include <vector>

#include "fs/engine/engine.h"
#include "overlay/report/differences.h"

namespace graftfs {

// Both tensors of a pair must have the same storage form. It reads only as far as the first
// difference, and not at all where the expressions are the same.
std::vector<bool> have_same_bytes(const std::vector<TensorPair>& pairs, Engine& engine);

// Equal for tensors whose bytes are known to be equal without reading them.
Digest expression_digest(const Tensor& tensor);
// Hashes of up to `limit` bytes of each part.
std::vector<Digest> content_digests(const std::vector<NamedTensor>& tensors, uint64_t limit,
                                    Engine& engine);

// Quantized weights are decoded. Null for a pair whose shapes differ, or whose values cannot be
// read. The figures do not depend on the number of threads.
std::vector<std::optional<ValueSums>> compare_values(const std::vector<TensorPair>& pairs,
                                                     Engine& engine);

}  // namespace graftfs
