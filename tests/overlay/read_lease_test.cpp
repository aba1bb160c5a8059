#include "overlay/source/local/read_lease.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

namespace graftfs {
namespace {

class ReadLeaseTest : public testing::Test {
 protected:
  ReadLeaseTest() { replace_file(path, "weights"); }
  ~ReadLeaseTest() override { ::unlink(path.c_str()); }

  // Not open, if it would have to wait.
  File writer() const {
    const int fd = ::open(path.c_str(), O_WRONLY | O_NONBLOCK);
    return fd < 0 ? File() : File::adopt(fd, path);
  }

  const Path path = Path(testing::TempDir()) / ("lease-" + std::to_string(::getpid()));
};

TEST_F(ReadLeaseTest, AWriterWaitsForTheLastHolder) {
  const File file(path, O_RDONLY);
  ReadLease lease(file);
  ReadLease::Hold first = lease.hold(), second = lease.hold();
  ASSERT_TRUE(first && second);
  first = nullptr;
  EXPECT_FALSE(writer());
  EXPECT_FALSE(lease.hold()) << "new holders could keep the writer waiting for ever";
  second = nullptr;
  EXPECT_TRUE(writer());
}

TEST_F(ReadLeaseTest, IsRefusedWhileAWriterHasTheFile) {
  const File file(path, O_RDONLY);
  ReadLease lease(file);
  File open_for_writing = writer();
  EXPECT_FALSE(lease.hold());
  open_for_writing = File();
  EXPECT_TRUE(lease.hold());
}

}  // namespace
}  // namespace graftfs
