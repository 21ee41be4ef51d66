#include <nanobind/nanobind.h>

#include <tensorcall/options.h>

NB_MODULE(_native, module) {
  module.def("rank_from_env", [] { return tensorcall::Options::from_env().rank; });
}
