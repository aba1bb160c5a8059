#pragma once

#include "cli/arguments.h"

namespace graftfs {

// $TMPDIR, or else /tmp.
Path temporary_folder();
// The folder's name contains the source's name, and is the same for the same user and recipe.
std::string run_folder_name(const Arguments& arguments);

// A folder that does not outlive this process, even if that is killed: a second process waits for
// its end, and then unmounts the folder and removes all that graftfs put there. Whatever else it
// finds, it keeps under another name, and says so. Make it while no other thread runs.
//
// A hidden file beside the folder is locked from before the folder is made until it is gone. That
// file also says what graftfs put there, so that a later run can tidy up if a whole pod is killed.
class RunFolder {
 public:
  // Makes it in `parent`, under that name or the next one that is free.
  RunFolder(const Path& parent, const std::string& name);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder() { remove(); }

  // Tidies up after the runs that have left their folders in `parent`.
  static void remove_abandoned(const Path& parent);

  const Path& path() const { return path_; }
  // What is put there between these two calls is graftfs's, and all else is the command's.
  void begin_filling() const;
  void hand_over() const;
  void remove();

 private:
  Path path_;
  File claim_;
  File lifeline_;  // The sweeper acts when this ends.
  pid_t sweeper_ = 0;
};

}  // namespace graftfs
