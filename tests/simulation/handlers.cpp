#include "tests/simulation/handlers.h"

#include <memory>
#include <stdexcept>
#include <thread>

#include "tests/simulation/script.h"

namespace tensorcall::simulation {
namespace {

using References = std::vector<Reference>;

// Lasts from the start of a handler until it has its answer.
class Serving {
 public:
  Serving(Process& process, const Value& value, int id, const Tensor& request, const References& references)
      : world_(process.world), call_(world_.ledger.find(id)), script_(process, call_, references) {
    world_.ledger.on_handler_start(call_, process.rank);
    const Call* const maker = call_.subject;
    if (!is_payload(request, id, call_.request_bytes) || ServedCall::current().caller() != call_.caller ||
        (maker != nullptr && !is_payload(std::get<Tensor>(value.as<Reply>()), maker->id, maker->reply_bytes)))
      Ledger::fail("wrong arguments", call_, "did not get what it was sent");
  }
  Serving(const Serving&) = delete;
  Serving& operator=(const Serving&) = delete;
  ~Serving() { world_.ledger.on_handler_end(call_); }

  void work() { world_.history.work_for(call_.work); }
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

Future<Reply> answer_at_once(std::unique_ptr<Serving> serving) { co_return serving->result(); }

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

}  // namespace

void serve_functions(Process& process) {
  ProcessGroupAgent& agent = *process.agent;
  const auto plain = [&](const Value& value, int id, const Tensor& request, const References& references) {
    return answer_plainly(process, value, id, request, references);
  };
  agent.serve("plain", plain);
  // Other calls may have its turn between two items.
  const auto generator = [&](const Value& value, int id, const Tensor& request,
                             const References& references) -> Generator<std::pair<int, Reply>> {
    const int items = process.world.ledger.find(id).items;
    const Reply reply = answer_plainly(process, value, id, request, references);
    for (int number = 0; number < items; ++number) {
      std::pair item(number, reply);
      co_yield std::move(item);
    }
  };
  agent.serve("plain_items", generator);
  for (const std::string name : {"serial0", "serial1"}) {
    agent.serve(name, plain, {.turn = name});
    agent.serve(name + "_items", generator, {.turn = name});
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
