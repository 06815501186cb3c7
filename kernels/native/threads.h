// The kernels' own threads, and their memory. XLA's threads sleep between calls, and a layer makes dozens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace k3 {

int Threads();

// While it lives, this thread counts denormal numbers as zero, or computes with them.
class Denormals {
 public:
  enum Mode { kFlushed, kKept };
  explicit Denormals(Mode mode);
  ~Denormals();

 private:
  const uint64_t before_;
};

// Runs task(context, 0 .. count - 1) on any threads, begun in that order, and returns when all are done.
// Denormal numbers count as zero on all of them, as in XLA. A task may throw nothing but std::bad_alloc.
void RunTasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

template <class Task>
void ParallelFor(int64_t count, const Task& task) {
  RunTasks(count, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// For small items, each of which touches about `floats` values. Less than a task's worth wakes no thread.
template <class Task>
void ParallelFor(int64_t count, int64_t floats, const Task& task) {
  const int64_t each = 1 + (1 << 16) / std::max<int64_t>(1, floats);
  ParallelFor((count + each - 1) / each, [&](int64_t piece) {
    for (int64_t i = piece * each; i < std::min(count, (piece + 1) * each); ++i) task(i);
  });
}

// Asks for huge pages under an array that is about to be written. Fresh small pages cost more than the writing.
void PreferHugePages(void* data, int64_t bytes);

struct Free {
  void operator()(void* memory) const;
};
using Floats = std::unique_ptr<float[], Free>;

// Aligned to a cache line, and not cleared.
Floats Allocate(int64_t count);

// Memory of the calling thread's own, until it next asks.
float* ThreadScratch(int64_t count);

}  // namespace k3
