#include "base/spare_cores.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <sstream>

#include "base/budget.h"

namespace graftfs {

SpareCores::Sample SpareCores::read(std::istream& stat, const Affinity& affinity,
                                    bool outranks_nice) {
  Sample sample;
  std::string line;
  std::getline(stat, line);  // The sums over all cores.
  while (std::getline(stat, line) && line.starts_with("cpu")) {
    size_t core = 0;
    double user = 0, nice = 0, system = 0, idle = 0, waiting = 0, hard = 0, soft = 0;
    std::istringstream(line.substr(3)) >> core >> user >> nice >> system >> idle >> waiting >>
        hard >> soft;
    if (!CPU_ISSET_S(core, sizeof affinity, affinity.data())) continue;
    ++sample.cores;
    sample.all += user + nice + system + idle + waiting + hard + soft;
    sample.unclaimed += idle + waiting + (outranks_nice ? nice : 0);
  }
  return sample;
}

unsigned SpareCores::between(const Sample& earlier, const Sample& later, unsigned allowed) {
  // The kernel's own work takes a little of a core that is otherwise free. A third would be too
  // much, since three busy threads on two cores leave each of them two thirds.
  constexpr double kTolerance = 0.3;
  const double elapsed = later.all - earlier.all;
  // Some sandboxes count nothing.
  if (elapsed <= 0 || later.cores != earlier.cores) return allowed / 2;
  const double spare = later.unclaimed - earlier.unclaimed + later.own - earlier.own;
  // The host's idle cores do not show how much of a quota is left.
  const unsigned most = allowed < later.cores ? allowed / 2 : allowed;
  return static_cast<unsigned>(
      std::clamp<double>(spare / elapsed * later.cores + kTolerance, 0, most));
}

SpareCores::Sample SpareCores::take_sample() {
  Affinity affinity{};
  ::sched_getaffinity(0, sizeof affinity, affinity.data());
  std::ifstream stat("/proc/stat");
  Sample sample = read(stat, affinity, ::getpriority(PRIO_PROCESS, 0) <= 0);
  sample.own = static_cast<double>(std::clock()) / CLOCKS_PER_SEC *
               static_cast<double>(::sysconf(_SC_CLK_TCK));
  return sample;
}

unsigned SpareCores::count() {
  const Moment now = Moment::clock::now();
  if (now - sampled_at_ < kPeriod) return count_;
  const Sample sample = take_sample();
  count_ = between(last_, sample, Machine::own().cores);
  last_ = sample;
  sampled_at_ = now;
  return count_;
}

}  // namespace graftfs
