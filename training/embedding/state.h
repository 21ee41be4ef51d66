// A table to tensors in the caller's memory and back. Any thread may call these.
#pragma once

#include "training/embedding/spec.h"
#include "training/service.h"

namespace tensorcall::training {

TensorDict read_state(const Service& service, const TableSpec& spec, TableState which);
void write_state(const Service& service, const TableSpec& spec, TableState which, const TensorDict& state);
void reset_state(const Service& service, const TableSpec& spec);

}  // namespace tensorcall::training
