#include "fs/tree/generations.h"

#include "fs/tree/status.h"
#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

using std::chrono_literals::operator""h;
using testing::ElementsAre;

std::set<pid_t> no_mappers(const std::set<uint64_t>& /*serials*/) { return {}; }

// A settling time of zero has always passed, and one of an hour never has.
struct Mount {
  explicit Mount(std::chrono::milliseconds settling_time)
      : generations(engine, ledger, nullptr, false, settling_time) {
    offer(inline_data("old"));
    generations.swap_due(no_mappers);
    first = shown();
  }

  void offer(const DataPtr& content) {
    generations.offer({View{.files = {plain_file("file", content)}}}, {},
                      Generations::Others::Remove);
  }

  ServedViewPtr shown() const { return generations.tree()->views().at({}); }

  Ledger ledger{kMiB};
  Engine engine{no_cache(), 1};
  Generations generations;
  ServedViewPtr first;
  const pid_t loader = ::getpid();  // One that has ended would be forgotten.
};

TEST(Generations, AnUnchangedViewKeepsItsInodes) {
  Mount mount(0s);
  mount.offer(inline_data("old"));
  EXPECT_THAT(mount.generations.pending(), testing::IsEmpty());
  mount.generations.swap_due(no_mappers);
  EXPECT_EQ(mount.shown(), mount.first);
}

TEST(Generations, AViewIsReplacedOnlyOnceItsFilesAreClosed) {
  Mount mount(0s);
  const Inode old = *mount.generations.tree()->look_up(Tree::kRoot, "file");
  ASSERT_TRUE(mount.generations.hold(mount.first, mount.loader));
  mount.offer(inline_data("new"));
  mount.generations.swap_due(no_mappers);
  EXPECT_THAT(mount.generations.pending(), ElementsAre(ViewPlace()));

  mount.first->loaders().note_close(mount.loader);
  mount.generations.swap_due(no_mappers);
  const Inode fresh = *mount.generations.tree()->look_up(Tree::kRoot, "file");
  EXPECT_EQ(read_through(*fresh.file->reader, 0, 3), "new");
  EXPECT_NE(fresh.serial(), old.serial());
  EXPECT_EQ(mount.generations.tree()->find(old.number), std::nullopt);
  EXPECT_FALSE(mount.generations.hold(mount.first, mount.loader));
}

TEST(Generations, AStatusOpenedBeforeASwapDescribesTheSuccessor) {
  Mount mount(0s);
  mount.offer(inline_data("new"));
  mount.generations.swap_due(no_mappers);
  ASSERT_NE(mount.shown(), mount.first);
  const Json views = mount_status({}, mount.engine, mount.generations, mount.first.get())["views"];
  ASSERT_EQ(views.size(), 1U);
  EXPECT_EQ(views[0]["generation"], mount.shown()->generation());
}

TEST(Generations, ALoaderBetweenTwoFilesKeepsItsView) {
  Mount mount(1h);
  ASSERT_TRUE(mount.generations.hold(mount.first, mount.loader));
  mount.first->loaders().note_close(mount.loader);
  mount.offer(inline_data("new"));
  mount.generations.swap_due(no_mappers);
  EXPECT_EQ(mount.shown(), mount.first);
}

// The search for mappings runs between the decision to replace a view and the switch.
TEST(Generations, APassthroughMappingOrAnOpenDuringTheSwapKeepsTheView) {
  for (const std::string_view event : {"nothing", "mapping", "open"}) {
    Mount mount(0s);
    ASSERT_TRUE(mount.generations.hold(mount.first, mount.loader));
    mount.first->loaders().note_passthrough();
    mount.first->loaders().note_close(mount.loader);
    mount.offer(inline_data("new"));
    mount.generations.swap_due([&](const std::set<uint64_t>& /*serials*/) {
      EXPECT_TRUE(event != "open" || mount.generations.hold(mount.first, mount.loader));
      return event == "mapping" ? std::set{mount.loader} : std::set<pid_t>();
    });
    EXPECT_EQ(mount.shown() == mount.first, event != "nothing") << event;
  }
}

TEST(Generations, AFailingViewIsReplacedAtOnceAndItsLoaderIsToldOnce) {
  Mount mount(1h);
  ASSERT_TRUE(mount.generations.hold(mount.first, mount.loader));
  mount.first->stats().record_error("an injected fault");
  mount.offer(inline_data("new"));
  mount.generations.swap_due(no_mappers);
  ASSERT_NE(mount.shown(), mount.first);
  EXPECT_FALSE(mount.shown()->loaders().take_interruption(::getppid()));
  EXPECT_TRUE(mount.shown()->loaders().take_interruption(mount.loader));
  EXPECT_FALSE(mount.shown()->loaders().take_interruption(mount.loader));
}

TEST(Generations, AViewWhoseSourceWasWrittenIsReplacedThoughOpen) {
  const TemporaryFolder folder;
  const Path path = folder.path / "source";
  const auto open = [&] {
    return whole_file_data(open_local_file(path, "source", "source", {true}));
  };
  replace_file(path, "old");
  Mount mount(0s);
  mount.offer(open());
  mount.generations.swap_due(no_mappers);
  const ServedViewPtr stale = mount.shown();
  ASSERT_TRUE(mount.generations.hold(stale, mount.loader));
  EXPECT_FALSE(stale->find_staleness());

  File(path, O_WRONLY).write(0, bytes_of("newer"));
  EXPECT_EQ(read_through(*stale->files()[0]->reader, 0, 3), "failed");
  EXPECT_TRUE(stale->find_staleness());
  mount.offer(open());
  mount.generations.swap_due(no_mappers);
  EXPECT_EQ(read_through(*mount.shown()->files()[0]->reader, 0, 5), "newer");
}

}  // namespace
}  // namespace graftfs
