#pragma once

#include "replay/host.h"

namespace torchpace::replay {

// All that is known of the steps.
struct Model {
  const Excerpt& excerpt;
  const Graph& graph;
  const Steps& steps;
  const std::vector<Segment>& segments;
  Roles roles;
};

// The mean step if that cause took no time; with kCompute, if nothing changed.
//
// The steps are played over and over until the pace is steady, so that work which one step leaves
// behind delays the next. A trace without steps is played once.
Time replay(const Model& model, Cause removed);

}  // namespace torchpace::replay
