#include "threads.h"

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

#include "kernels.h"

namespace k3 {
namespace {

// Long enough to bridge the Python between two stages, and short beside a read from the disk.
constexpr auto kStayAwake = std::chrono::microseconds(1000);
constexpr int64_t kHugePage = 2 << 20;

#if defined(__x86_64__)
constexpr uint64_t kFlushFlags = 0x8040;
uint64_t GetFlags() { return __builtin_ia32_stmxcsr(); }
void SetFlags(uint64_t flags) { __builtin_ia32_ldmxcsr(flags); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushFlags = 1 << 24;
uint64_t GetFlags() {
  uint64_t flags;
  asm volatile("mrs %0, fpcr" : "=r"(flags));
  return flags;
}
void SetFlags(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#else
constexpr uint64_t kFlushFlags = 0;
uint64_t GetFlags() { return 0; }
void SetFlags(uint64_t) {}
#endif

// Spins for a moment, and then lets any other thread have the core.
template <class Condition>
bool SoonTrue(const Condition& condition) {
  for (int spin = 0; spin < 64; ++spin) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

// The caller works too, and waits only for tasks that have begun. So a helper that is asleep delays nobody.
class Pool {
 public:
  std::atomic<int> threads{1};

  void Run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    const std::lock_guard<std::mutex> turn(turn_);
    StartHelpers();
    task_ = task, context_ = context, count_ = count, done_ = 0, out_of_memory_ = false;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      const std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Work();
    while (!SoonTrue([&] { return done_ == count; })) continue;
    if (out_of_memory_) throw std::bad_alloc();
  }

 private:
  void StartHelpers() {
    try {
      for (; helpers_ + 1 < threads; ++helpers_) std::thread(&Pool::Help, this, helpers_ + 1).detach();
    } catch (const std::system_error&) {
      threads = helpers_ + 1;  // the process may have no more
    }
  }

  // A claim holds the call open, so only after one may its other fields be read.
  void Work() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        task_(context_, count_ - left);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      ++done_;
      left = unclaimed_;
    }
  }

  void Help(int number) {
    const Denormals flushed(Denormals::kFlushed);
    const auto is_needed = [&] { return unclaimed_ > 0 && number < threads; };
    for (;; Work()) {
      const auto deadline = std::chrono::steady_clock::now() + kStayAwake;
      while (!SoonTrue(is_needed)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        if (!is_needed()) wake_.wait(lock);
        --sleepers_;
        if (number < threads) break;
      }
    }
  }

  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  int helpers_ = 0;
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> out_of_memory_{false};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> done_{0};
};

Pool& ThePool() {
  static Pool& pool = *new Pool;  // never destroyed, since its helpers outlive main
  return pool;
}

}  // namespace

Denormals::Denormals(Mode mode) : before_(GetFlags()) {
  SetFlags(mode == kFlushed ? before_ | kFlushFlags : before_ & ~kFlushFlags);
}

Denormals::~Denormals() { SetFlags(before_); }

void SetThreads(int count) { ThePool().threads = std::max(1, count); }

int Threads() { return ThePool().threads; }

void RunTasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const Denormals flushed(Denormals::kFlushed);
  if (count > 1) return ThePool().Run(count, task, context);
  if (count == 1) task(context, 0);
}

void PreferHugePages([[maybe_unused]] void* data, int64_t bytes) {
  if (bytes < 2 * kHugePage) return;
#ifdef MADV_HUGEPAGE
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = (start + kHugePage - 1) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Free::operator()(void* memory) const { operator delete(memory, std::align_val_t{64}); }

Floats Allocate(int64_t count) {
  void* memory = operator new(count * sizeof(float), std::align_val_t{64});
  PreferHugePages(memory, count * sizeof(float));
  return Floats(static_cast<float*>(memory));
}

float* ThreadScratch(int64_t count) {
  thread_local Floats scratch;
  thread_local int64_t size = 0;
  if (count > size) scratch = Allocate(count), size = count;
  return scratch.get();
}

}  // namespace k3
