#pragma once

#include "overlay/source/folder.h"

namespace graftfs {

// A PyTorch file with one of its mappings chosen. Each choice is a source of its own.
class MappingFolder final : public Folder {
 public:
  MappingFolder(FolderPtr whole, std::string pointer)
      : whole_(std::move(whole)),
        pointer_(std::move(pointer)),
        label_(whole_->label() + '#' + pointer_) {}

  const std::string& label() const override { return label_; }
  const std::vector<std::string>& names() const override { return whole_->names(); }
  SourceFilePtr open(const std::string& name) override { return whole_->open(name); }
  SourceFilePtr open_weights(const std::string& name) override {
    return whole_->open_weights(name);
  }
  bool is_remote() const override { return whole_->is_remote(); }
  std::optional<std::string_view> mapping() const override { return pointer_; }

 private:
  FolderPtr whole_;
  std::string pointer_, label_;
};

}  // namespace graftfs
