#include "tests/simulation/handlers.h"

#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <thread>

#include "tests/simulation/script.h"

namespace tensorcall::simulation {
namespace {

using References = std::vector<Reference>;
using Items = Generator<std::pair<int, Reply>>;
// The result of a batched function, whose rows are replies.
using Replies = std::tuple<Tensor, std::vector<References>, int>;

bool is_subject_of(const Call& call, const Value& value) {
  const Call* const maker = call.subject;
  return maker == nullptr || is_payload(std::get<Tensor>(value.as<Reply>()), maker->id, maker->reply_bytes);
}

// Lasts from the start of a handler until it has its answer.
class Serving {
 public:
  Serving(Process& process, const Value& value, int id, const Tensor& request, const References& references)
      : world_(process.world), call_(world_.ledger.find(id)), script_(process, call_, references) {
    world_.ledger.on_handler_start({&call_}, process.rank);
    if (!is_payload(request, id, call_.request_bytes) || ServedCall::current().caller() != call_.caller ||
        !is_subject_of(call_, value))
      fail("wrong arguments", call_, "did not get what it was sent");
  }
  Serving(const Serving&) = delete;
  Serving& operator=(const Serving&) = delete;
  ~Serving() { world_.ledger.on_handler_end({&call_}); }

  void work() { world_.ledger.work_for({&call_}, call_.work); }
  void make_calls() { script_.run(call_.may_nest ? kernel::random().pick({0, 0, 1, 1, 2}) : 0); }
  Script::Started start_async() { return script_.start_async(); }

  Reply result() const {
    if (call_.throws) throw std::runtime_error(std::to_string(call_.id));
    return script_.reply();
  }

 private:
  World& world_;
  Call& call_;
  Script script_;
};

Reply answer_plainly(Process& process, const Value& value, int id, const Tensor& request,
                     const References& references) {
  Serving serving(process, value, id, request, references);
  serving.work();
  serving.make_calls();
  return serving.result();
}

void answer_later(Responder<Reply> responder, std::unique_ptr<Serving> serving) {
  serving->work();
  try {
    responder.reply(serving->result());
  } catch (const std::runtime_error&) {
    responder.fail(std::current_exception());
  }
}

Future<Reply> answer_in_coroutine(Ledger& ledger, std::unique_ptr<Serving> serving) {
  serving->work();
  for (int calls = 1 + kernel::random().below(2); calls > 0; --calls) {
    Script::Started nested = serving->start_async();
    if (!nested.future.valid()) continue;
    const Ledger::Wait wait = ledger.begin_wait(false);
    try {
      const Reply reply = co_await nested.future;
      ledger.on_result(*nested.call, wait, std::get<Tensor>(reply));
    } catch (const std::exception& error) {
      ledger.on_error(*nested.call, wait, error);
    }
  }
  co_return serving->result();
}

// An actor's turn ends with the result, before the coroutine's parameters are destroyed.
Future<Reply> answer_at_once(std::unique_ptr<Serving> serving) {
  Reply reply = std::exchange(serving, nullptr)->result();
  co_return reply;
}

Future<Reply> answer_in_continuation(Ledger& ledger, std::unique_ptr<Serving> serving) {
  serving->work();
  Script::Started nested = serving->start_async();
  if (!nested.future.valid()) return answer_at_once(std::move(serving));
  return nested.future.then([&ledger, call = nested.call, wait = ledger.begin_wait(false),
                             serving = std::move(serving)](Future<Reply> done) mutable {
    Script::finish(ledger, *call, wait, done);
    return std::exchange(serving, nullptr)->result();
  });
}

// Other calls may have its turn between two items.
Items answer_with_items(Process& process, const Value& value, int id, const Tensor& request,
                        const References& references) {
  const int items = process.world.ledger.find(id).items;
  const Reply reply = answer_plainly(process, value, id, request, references);
  for (int number = 0; number < items; ++number) {
    std::pair item(number, reply);
    co_yield std::move(item);
  }
}

// Each call's reply is its own request.
Replies answer_batch(Process& process, const Value& value, const Tensor& requests) {
  Ledger& ledger = process.world.ledger;
  std::vector<Call*> calls(requests.shape()[0]);
  const std::size_t bytes = requests.nbytes() / calls.size();
  for (std::size_t row = 0; row < calls.size(); ++row) {
    Tensor request = Tensor::empty({static_cast<std::int64_t>(bytes)}, DType::uint8);
    std::memcpy(request.data(), static_cast<const std::byte*>(requests.data()) + row * bytes, bytes);
    int id = 0;
    std::memcpy(&id, request.data(), sizeof id);
    const Call& call = *(calls[row] = &ledger.find(id));
    if (!is_payload(request, id, call.request_bytes) || !is_subject_of(call, value))
      fail("wrong arguments", call, "did not get what it was sent");
  }
  ledger.on_handler_start(calls, process.rank);
  ledger.work_for(calls, calls[0]->work);
  ledger.on_handler_end(calls);
  if (const auto thrower = std::ranges::find_if(calls, &Call::throws); thrower != calls.end())
    throw std::runtime_error(std::to_string((*thrower)->id));
  return {requests, std::vector<References>(calls.size()), 0};
}

Batch batch_of(const Scenario& scenario) {
  Batch batch = scenario.batch;
  if (scenario.sabotage == Sabotage::large_batches) batch.max_size *= 2;
  if (scenario.sabotage == Sabotage::early_batches) batch.max_wait = {};
  return batch;
}

// By id. A served class's constructor gets nothing but the call's arguments.
std::map<int, Process*> serving_processes;

// Its methods do what the functions of the same kind do on a reference's value.
class ServedActor {
 public:
  ServedActor(const Value& value, int id, const Tensor& request, const References& references)
      : process_(*serving_processes.at(kernel::current_process())),
        value_(Value::from(answer_plainly(process_, value, id, request, references))) {}

  Reply plain(int id, const Tensor& request, const References& references) {
    return answer_plainly(process_, value_, id, request, references);
  }
  Items items(int id, const Tensor& request, const References& references) {
    return answer_with_items(process_, value_, id, request, references);
  }
  Future<Reply> future(int id, const Tensor& request, const References& references) {
    return answer_in_continuation(process_.world.ledger,
                                  std::make_unique<Serving>(process_, value_, id, request, references));
  }
  Replies batch(int /*id*/, const Tensor& requests, const References& /*references*/) {
    return answer_batch(process_, value_, requests);
  }

 private:
  Process& process_;
  const Value value_;
};

void serve_actors(Process& process) {
  const Scenario& scenario = process.world.scenario;
  serving_processes[process.id] = &process;
  process.agent->serve("method_batch",
                       [](const Object<ServedActor>& actor, int id, const Tensor& requests,
                          const References& references) { return actor->batch(id, requests, references); },
                       {.batch = batch_of(scenario)});
  process.agent->serve_class<ServedActor(Value, int, Tensor, References)>(
      "create", {.concurrent = scenario.sabotage == Sabotage::concurrent_actors},
      Method<&ServedActor::plain>{"method"}, Method<&ServedActor::items>{"method_items"},
      Method<&ServedActor::future>{"future_method"}, Method<&ServedActor::batch>{"method_batch"});
}

}  // namespace

void serve_functions(Process& process) {
  ProcessGroupAgent& agent = *process.agent;
  const auto plain = [&](const Value& value, int id, const Tensor& request, const References& references) {
    return answer_plainly(process, value, id, request, references);
  };
  const auto generator = [&](const Value& value, int id, const Tensor& request,
                             const References& references) {
    return answer_with_items(process, value, id, request, references);
  };
  const auto batched = [&](const Value& value, int /*id*/, const Tensor& requests,
                           const References& /*references*/) {
    return answer_batch(process, value, requests);
  };
  serve_actors(process);
  agent.serve("plain", plain);
  agent.serve("plain_items", generator);
  agent.serve("plain_batch", batched, {.batch = batch_of(process.world.scenario)});
  for (const std::string name : {"serial0", "serial1"}) {
    agent.serve(name, plain, {.turn = name});
    agent.serve(name + "_items", generator, {.turn = name});
    agent.serve(name + "_batch", batched, {.turn = name, .batch = batch_of(process.world.scenario)});
  }
  agent.serve("deferred", [&](Responder<Reply> responder, const Value& value, int id, const Tensor& request,
                              const References& references) {
    auto serving = std::make_unique<Serving>(process, value, id, request, references);
    serving->make_calls();
    std::thread(answer_later, std::move(responder), std::move(serving)).detach();
  });
  for (const auto& [name, answer] :
       {std::pair("future", &answer_in_continuation), std::pair("coroutine", &answer_in_coroutine)}) {
    agent.serve(name, [&process, answer = answer](const Value& value, int id, const Tensor& request,
                                                  const References& references) {
      return answer(process.world.ledger, std::make_unique<Serving>(process, value, id, request, references));
    });
  }
}

}  // namespace tensorcall::simulation
