// A client from Thrift's stock compiler calls a C++ agent. tests/python/test_gateway.py has the rest.
#include "stock/Gateway.h"

#include <cstring>
#include <future>

#include <thrift/protocol/TBinaryProtocol.h>
#include <thrift/protocol/TCompactProtocol.h>
#include <thrift/transport/TBufferTransports.h>
#include <thrift/transport/TSocket.h>

#include <tensorcall/gateway.h>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

namespace stock = tensorcall_gateway;
namespace thrift = apache::thrift;

constexpr const char* kSecret = "the gateway's secret";

stock::GatewayClient client_of(const Gateway& gateway, bool is_compact) {
  constexpr int kLargest = 1 << 30;
  const auto limits = std::make_shared<thrift::TConfiguration>(kLargest, kLargest);
  const auto socket = std::make_shared<thrift::transport::TSocket>("127.0.0.1", gateway.port(), limits);
  const auto framed = std::make_shared<thrift::transport::TFramedTransport>(socket, limits);
  framed->open();
  std::shared_ptr<thrift::protocol::TProtocol> protocol =
      std::make_shared<thrift::protocol::TBinaryProtocol>(framed);
  if (is_compact) protocol = std::make_shared<thrift::protocol::TCompactProtocol>(framed);
  stock::GatewayClient client(protocol);
  client.login(kSecret);
  return client;
}

stock::Value tensor_of(Int floats) {
  stock::Value value;
  value.__isset.tensor = true;
  value.tensor.dtype = "float32";
  value.tensor.shape = {floats};
  value.tensor.data = Bytes(pattern(floats).buffer()).chars();
  return value;
}

stock::Value result_of(stock::GatewayClient& client, const std::string& name,
                       const std::vector<stock::Value>& arguments, double timeout = 0) {
  stock::Value result;
  client.call(result, name, arguments, {}, timeout);
  return result;
}

stock::GatewayError error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const stock::GatewayError& error) {
    return error;
  }
  throw std::logic_error("it has not failed");
}

GatewayOptions exporting(std::vector<std::string> functions) {
  return {.functions = std::move(functions), .secret = kSecret, .port = 0};
}

class StockClient : public testing::TestWithParam<bool> {
 protected:
  Gate gate;
  Cluster group{1, "tcp"};
};

INSTANTIATE_TEST_SUITE_P(, StockClient, testing::Bool(),
                         [](const auto& each) { return each.param ? "compact" : "binary"; });

TEST_P(StockClient, EchoesATensorOf64MiB) {
  const Gateway gateway(group[0], exporting({"echo"}));
  stock::GatewayClient client = client_of(gateway, GetParam());
  const std::vector arguments = {tensor_of(16 << 20)};
  EXPECT_TRUE(result_of(client, "echo", arguments) == arguments[0]);
}

TEST_P(StockClient, GetsEachFailureAsTheDeclaredException) {
  group[0].serve("add", [](Int a, Int b) { return a + b; });
  group[0].serve("fail", []() -> Int { throw std::out_of_range("no such row \xff"); });
  group[0].serve("block", [this] { gate.pass(); });
  const Gateway gateway(group[0], exporting({"add", "fail", "block"}));
  stock::GatewayClient client = client_of(gateway, GetParam());
  stock::Value two;
  two.__set_integer(2);

  const stock::GatewayError failure = error_of([&] { result_of(client, "fail", {}); });
  EXPECT_EQ(failure.kind, stock::ErrorKind::FUNCTION_FAILED);
  EXPECT_EQ(failure.type_name + ": " + failure.message, "std::out_of_range: no such row ?");
  EXPECT_EQ(error_of([&] { result_of(client, "add", {two}); }).kind, stock::ErrorKind::WRONG_ARGUMENTS);
  EXPECT_EQ(error_of([&] {
              client.call(two, "add", {two}, {{"b", two}}, 0);
            }).kind,
            stock::ErrorKind::WRONG_ARGUMENTS);
  EXPECT_EQ(error_of([&] { result_of(client, "echo", {two}); }).kind, stock::ErrorKind::UNKNOWN_FUNCTION);
  EXPECT_EQ(error_of([&] { result_of(client, "block", {}, 0.03); }).kind, stock::ErrorKind::TIMED_OUT);
  gate.open();
  EXPECT_EQ(result_of(client, "add", {two, two}).integer, 4);
}

TEST_P(StockClient, IsCutOffByAGatewayThatClosesWhileItsHandlerRuns) {
  group[0].serve("block", [this] { gate.pass(); });
  std::optional<Gateway> gateway(std::in_place, group[0], exporting({"block"}));
  stock::GatewayClient client = client_of(*gateway, GetParam());
  auto call = std::async(std::launch::async, [&] { result_of(client, "block", {}); });
  ASSERT_TRUE(gate.await_arrivals(1));
  gateway.reset();
  EXPECT_THROW(call.get(), thrift::TException);
  gate.open();
}

TEST(ThriftGateway, Carries3GiBOverOneConnection) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "it takes minutes under ThreadSanitizer, and reaches no other code";
#endif
  constexpr Int kFloats = 2 << 20;
  Cluster group(1, "tcp");
  group[0].serve("last", [](const Tensor& tensor) { return tensor.data<float>()[tensor.numel() - 1]; });
  const Gateway gateway(group[0], exporting({"last"}));
  stock::GatewayClient client = client_of(gateway, false);
  const std::vector arguments = {tensor_of(kFloats)};
  const float last = pattern(kFloats).data<float>()[kFloats - 1];
  for (int i = 0; i != 384; ++i) ASSERT_EQ(result_of(client, "last", arguments).real, last);
  stock::Statistics statistics;
  client.statistics(statistics);
  EXPECT_GT(statistics.bytes_received, Int{3} << 30);
}

TEST(ThriftGateway, ServesManyClientsAtOnce) {
  Gate gate;
  Cluster group(1, "tcp");
  group[0].serve("block", [&] { gate.pass(); });
  const Gateway gateway(group[0], exporting({"block"}));
  in_parallel(9, [&](int number) {
    if (number == 0) {
      EXPECT_TRUE(gate.await_arrivals(8));
      return gate.open();
    }
    stock::GatewayClient client = client_of(gateway, number % 2 == 0);
    EXPECT_TRUE(result_of(client, "block", {}).__isset.none);
  });
}

}  // namespace
}  // namespace tensorcall::test
