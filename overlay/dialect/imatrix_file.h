#pragma once

// The entries of an imatrix, as tensors that read its file.

#include "codec/imatrix.h"
#include "overlay/recipe/context.h"

namespace graftfs {

class ImatrixFile {
 public:
  // One matrix's importances: a row of an entry, or ones if it has no entry's name.
  struct Row {
    std::string_view entry = {};
    uint64_t number = 0;
  };

  // The source is the file, or a folder or repository that has one imatrix.
  ImatrixFile(const Node& source, StepContext& context);

  const SourceFile::Facts& facts() const { return file_->facts(); }
  const ImatrixHeader& header() const { return *header_; }

  // The sums of squares, by the names of their weights.
  const Tensors& sums() const { return sums_; }

  // Returns an F32 tensor of [rows, columns], which is computed when it is read.
  Tensor importances(const std::vector<Row>& rows, uint64_t columns) const;

 private:
  SourceFilePtr file_;
  std::shared_ptr<const ImatrixHeader> header_;
  Tensors sums_;
  std::map<std::string, DataPtr, std::less<>> counts_;
};

}  // namespace graftfs
