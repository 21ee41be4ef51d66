// All that a program needs to serve and call functions. Files are in <tensorcall/file.h>, the training blocks
// in <tensorcall/training/>, and what transport authors need in <tensorcall/transport.h>.
#pragma once

#include <tensorcall/actor.h>
#include <tensorcall/agent.h>
#include <tensorcall/client.h>
#include <tensorcall/convert.h>
#include <tensorcall/cuda_stream.h>
#include <tensorcall/error.h>
#include <tensorcall/future.h>
#include <tensorcall/member.h>
#include <tensorcall/message.h>
#include <tensorcall/options.h>
#include <tensorcall/reference.h>
#include <tensorcall/responder.h>
#include <tensorcall/served_call.h>
#include <tensorcall/stream.h>
#include <tensorcall/tensor.h>
#include <tensorcall/trace_span.h>
#include <tensorcall/value.h>
