// The threads of an exported model.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace pycompile::exported {

// Workers that join a calling thread for one job at a time. Several callers take turns.
class Pool {
 public:
  using Job = std::function<void(int thread, int count)>;

  explicit Pool(int threads) : team_(new Team) {
    try {
      for (int thread = 1; thread < threads; ++thread)
        team_->workers.emplace_back([team = team_.get(), thread, threads] { team->serve(thread, threads); });
    } catch (...) {
      team_->stop();
      throw;
    }
  }

  ~Pool() {
    if (is_forked())
      team_.release();  // there is nobody to wait for, and its locks may be held
    else
      team_->stop();
  }

  int size() const { return team_->workers.size() + 1; }

  // The job must not throw.
  void run(const Job& job) {
    if (size() == 1 || is_forked()) return job(0, 1);
    const std::lock_guard turn(team_->turn);
    team_->busy = size() - 1;
    team_->announce(&job);
    job(0, size());
    while (team_->busy) std::this_thread::yield();
  }

 private:
  // How long a worker stays awake for the next job. Waking it takes about as long.
  static constexpr std::chrono::microseconds kPatience{200};

  struct Team {
    std::vector<std::thread> workers;
    std::mutex turn, sleep;
    std::condition_variable news;
    const Job* job = nullptr;  // none means that the workers should end
    alignas(64) std::atomic<int64_t> jobs = 0;
    alignas(64) std::atomic<int> busy = 0;

    void announce(const Job* next) {
      {
        const std::lock_guard lock(sleep);
        job = next;
        ++jobs;
      }
      news.notify_all();
    }

    void serve(int thread, int count) {
      for (int64_t done = 0;; ++done, --busy) {
        const auto deadline = std::chrono::steady_clock::now() + kPatience;
        while (jobs == done && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
        if (jobs == done) {
          std::unique_lock lock(sleep);
          news.wait(lock, [&] { return jobs != done; });
        }
        if (!job) return;
        (*job)(thread, count);
      }
    }

    void stop() {
      announce(nullptr);
      for (std::thread& worker : workers) worker.join();
    }
  };

  // A child of the process that made the pool has none of its workers.
  bool is_forked() const { return getpid() != owner_; }

  std::unique_ptr<Team> team_;
  const pid_t owner_ = getpid();
};

}  // namespace pycompile::exported
