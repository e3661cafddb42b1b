// Windows overlap, so tasks that add to the input's gradient divide its pixels among them.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace fnn {

// Both count through the whole batch.
struct Share {
  Range pixels;     // which only this task writes
  Range positions;  // whose windows reach those
};

// Whole examples, or strips of them if there are few. The shapes alone decide.
class Shares {
 public:
  // A share of fewer than `least` positions spends too long on the weights.
  Shares(const Windows& windows, Index least) : windows_(windows) {
    while (axis_ < 2 && windows.axes[axis_].size == 1 && windows.axes[axis_].output == 1) ++axis_;
    const Axis& axis = windows.axes[axis_];
    const Index wanted = std::clamp<Index>(windows.batch * windows.positions() / least, 2, 64);
    groups_ = std::min(windows.batch, wanted / 2 * 2);
    // The windows across a cut are computed twice.
    const Index most = std::max<Index>(axis.size / (4 * axis.span()), 2);
    if (windows.batch < 8) strips_ = std::min({wanted / groups_, most, axis.size});
  }

  Index count() const { return groups_ * strips_; }

  Share operator[](Index i) const {
    const Range examples = Range{0, windows_.batch}.part(i / strips_, groups_);
    const Index pixels = windows_.pixels(), positions = windows_.positions();
    const Axis& axis = windows_.axes[axis_];
    const Range rows = Range{0, axis.size}.part(i % strips_, strips_);
    const auto first_from = [&](Index start) {
      const Index output = ceil_div(std::max<Index>(start + axis.before, 0), axis.stride);
      return std::min(output, axis.output) * (positions / axis.output);
    };
    const Index row = pixels / axis.size, first = examples.first, last = examples.last - 1;
    return {{first * pixels + rows.first * row, last * pixels + rows.last * row},
            {first * positions + first_from(rows.first - axis.span() + 1),
             last * positions + first_from(rows.last)}};
  }

 private:
  Windows windows_;
  std::size_t axis_ = 0;
  Index groups_ = 1, strips_ = 1;
};

}  // namespace fnn
