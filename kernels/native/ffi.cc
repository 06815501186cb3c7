// The kernels as XLA custom calls, on XLA's own thread pool.
#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "product.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// The caller works too, and waits only for tasks that have begun. So a pool whose threads are all busy,
// or of which the caller is itself a thread, cannot stall it.
class PoolExecutor : public k3::Executor {
 public:
  explicit PoolExecutor(ffi::ThreadPool& pool) : pool_(pool) {}

  void Run(int64_t count, void (*task)(const void*, int64_t), const void* context) const override {
    struct Progress {
      std::atomic<int64_t> next{0}, done{0};
    };
    const auto progress = std::make_shared<Progress>();  // a late helper outlives this call
    const auto work = [=] {
      for (int64_t i; (i = progress->next++) < count; ++progress->done) task(context, i);
    };
    const int64_t threads = std::min<int64_t>(count, pool_.num_threads());
    for (int64_t helper = 1; helper < threads; ++helper) pool_.Schedule([work] { work(); });
    work();
    while (progress->done < count) std::this_thread::yield();
  }

 private:
  ffi::ThreadPool& pool_;
};

ffi::Error Invalid(const char* message) { return ffi::Error(ffi::ErrorCode::kInvalidArgument, message); }

// The `bytes` bytes at `offset` of a buffer, or null if they lie outside it.
const uint8_t* Locate(ffi::AnyBuffer& buffer, ffi::BufferR0<ffi::S32>& offset, int64_t bytes) {
  const int64_t begin = *offset.typed_data();
  if (begin < 0 || begin + bytes > static_cast<int64_t>(buffer.size_bytes())) return nullptr;
  return static_cast<const uint8_t*>(buffer.untyped_data()) + begin;
}

ffi::Error Multiply(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer codes,
                    ffi::BufferR0<ffi::S32> codes_offset, ffi::AnyBuffer scales, ffi::BufferR0<ffi::S32> scales_offset,
                    ffi::ResultBufferR2<ffi::F32> y, int32_t format, int32_t instruction_set) {
  const k3::InstructionSet* isa = k3::Supported(instruction_set);
  if (!isa) return Invalid("this CPU lacks the instruction set");
  if (format < k3::kF32 || format > k3::kMXFP4) return Invalid("unknown weight format");
  k3::Matrix w = {static_cast<k3::Format>(format), nullptr, nullptr, y->dimensions()[1], x.dimensions()[1]};
  if (w.format == k3::kMXFP4 && w.columns % k3::kGroup) return Invalid("an MXFP4 row must hold whole groups");
  w.codes = Locate(codes, codes_offset, k3::CodeBytes(w));
  w.scales = Locate(scales, scales_offset, k3::ScaleBytes(w));
  if (!w.codes || !w.scales) return Invalid("the weights lie outside their buffer");
  try {
    k3::Multiply(*isa, PoolExecutor(pool), w, x.typed_data(), x.dimensions()[0], y->typed_data());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "no memory for the packed activations");
  }
  return ffi::Error::Success();
}

ffi::Error SumSquares(ffi::ThreadPool pool, ffi::BufferR1<ffi::F32> values, ffi::ResultBufferR0<ffi::F32> sum) {
  const k3::InstructionSet* isa = k3::Supported(0);
  if (!isa) return Invalid("this CPU lacks the instruction set");
  *sum->typed_data() = k3::SumSquares(*isa, PoolExecutor(pool), values.typed_data(), values.element_count());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(k3_multiply, Multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<int32_t>("format")
                                  .Attr<int32_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    k3_sum_squares, SumSquares,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR1<ffi::F32>>().Ret<ffi::BufferR0<ffi::F32>>());

extern "C" int k3_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int k3_ffi_minor() { return XLA_FFI_API_MINOR; }

extern "C" const char* k3_instruction_set(int index) {
  const k3::InstructionSet* isa = k3::Supported(index);
  return isa ? isa->name : nullptr;
}

#pragma GCC visibility pop
