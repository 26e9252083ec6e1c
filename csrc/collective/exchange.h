// Collectives between the ranks of one pod. Data of any size streams through the fixed window in chunks.
// The caller has already checked that every rank makes the same call.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "collective/reduce.h"
#include "collective/window.h"

namespace roundel {

struct Span {
  char* data;
  size_t bytes;
};

// Works in place, and treats the spans as one run of bytes: many tensors are fused with no packing step.
void allreduce(Window& window, const std::vector<Span>& spans, Dtype dtype, Combine combine, double scale);
void broadcast(Window& window, const std::vector<Span>& spans, int root);

// `sent[r]` goes to rank r and `received[r]` comes from it.
void alltoall(Window& window, const std::vector<Span>& sent, const std::vector<Span>& received);

// An allgather of short messages, in two halves, so that the caller can wait in between with Window::wait.
// `collect_messages` returns nothing when every rank's message equals `mine`, which is the usual case.
void post_message(Window& window, std::string_view mine);
std::vector<std::string> collect_messages(Window& window, std::string_view mine);

}  // namespace roundel
